import pytest

from tools import coverage
from tools.bench import tables
from tools.uncompiled import page as uncompiled


def test_the_benchmark_tables_are_those_of_the_results():
    page = tables.PAGE.read_text()
    assert tables.render(page) == page
    assert all(f"<!-- table: {name} " in page for name in tables.TABLES)


def test_the_tables_of_models_are_those_of_the_sweep():
    page, rows = coverage.PAGE.read_text(), list(coverage.load().values())
    assert coverage.render(page, rows) == page
    assert rows and not [row["model"] for row in rows if row["result"].isupper()]


@pytest.mark.slow
def test_the_table_of_uncompiled_architectures_is_that_of_the_sweep():
    page, rows = uncompiled.PAGE.read_text(), uncompiled.load()
    assert rows and uncompiled.render(page, rows) == page
