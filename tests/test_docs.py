from tools.bench import tables


def test_the_benchmark_tables_are_those_of_the_results():
    page = tables.PAGE.read_text()
    assert tables.render(page) == page
    assert all(f"<!-- table: {name} " in page for name in tables.TABLES)
