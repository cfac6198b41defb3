"""The config field, in fresh processes: what counts is the order in which things are imported."""

import json
import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.slow
PRELUDE = """
import json, pickle, sys
def error(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except Exception as caught:
        return str(caught)
def say(**facts):
    print(json.dumps(facts))
"""


def facts(program, environment):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(program)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


def test_the_field(environment):
    found = facts(
        """
        from vllm import LLM
        from vllm.config import CompilationConfig
        from vllm.compilation.passes.inductor_pass import CallableInductorPass
        KEY, WRITE = "post_grad_custom_post_pass", "vllm::unified_kv_cache_update"

        def settled(cls=CompilationConfig, **options):
            config = cls(mode=3, **options)
            config.set_splitting_ops_for_v1("naive")
            return config

        def key(config):
            for part in (config, config.pass_config):  # From 0.36, an engine must fill these in.
                unset = [k for k, v in vars(part).items() if type(v).__name__ == "_RuntimeDefault"]
                vars(part).update(dict.fromkeys(unset))
            return (getattr(config, "compile_factors", None) or config.compute_hash)()

        ours = {"custom_passes": [], "custom_overrides": []}
        unasked, stock = settled(), settled(CompilationConfig.__base__)
        loaded = [name for name in sys.modules if name.startswith(("fusion_kern", "fusion_patt"))]
        theirs = CallableInductorPass(print, uuid="theirs")
        asked = settled(custom_passes=["all"], inductor_compile_config={KEY: theirs})
        own = settled(custom_passes=["all"], splitting_ops=[WRITE], compile_ranges_endpoints=[9])
        moe, rope = (settled(custom_passes=[name]) for name in ("moe", "qk_norm_rope"))
        copy = pickle.loads(pickle.dumps(asked))
        say(
            loaded=loaded,
            same_as_stock=vars(unasked) == vars(stock) | ours,
            hashes=[repr(key(config)) for config in (stock, unasked, asked, copy)],
            chained=asked.inductor_compile_config[KEY].after is theirs,
            cuts=[WRITE in config.splitting_ops for config in (asked, own)],
            ranges=[config.compile_ranges_endpoints for config in (asked, own, moe, rope)],
            errors=[
                error(LLM, "no-such-model", compilation_config={"custom_passes": passes})
                for passes in (["qk_nrom_rope"], [3], 3)
            ],
        )
        """,
        environment,
    )
    assert found["loaded"] == [] and found["same_as_stock"] and found["chained"]
    stock, unasked, asked, copy = found["hashes"]
    assert stock == unasked != asked == copy
    assert (found["cuts"], found["ranges"]) == ([False, True], [[64], [9], [64], None])
    misspelt, wrong_entry, wrong_type = found["errors"]
    assert "the nearest is 'qk_norm_rope'" in misspelt
    assert "not 3" in wrong_entry and "custom_passes" in wrong_type


def test_batch_invariance_leaves_only_the_users_rules(environment):
    """Even by force. Another graph for small batches, or other cuts, could end it too."""
    found = facts(
        """
        from vllm.config import CompilationConfig
        from fusion_passes.vllm import VllmPass

        def own(graph):
            pass

        stock, asked = (CompilationConfig(mode=3, custom_passes=x) for x in ([], ["all", own]))
        for config in (stock, asked):
            config.set_splitting_ops_for_v1("naive")
        passes = asked.inductor_compile_config["post_grad_custom_post_pass"], VllmPass(["moe", own])
        say(
            selected=[[x.selection.names, x.selection.own == (own,)] for x in passes],
            graphs=[[x.splitting_ops, x.compile_ranges_endpoints] for x in (stock, asked)],
            reason=passes[0].withheld,
        )
        """,
        {**environment, "VLLM_BATCH_INVARIANT": "1"},
    )
    assert found["selected"] == [[[], True]] * 2 and found["graphs"][0] == found["graphs"][1]
    assert found["reason"].startswith("VLLM_BATCH_INVARIANT is set")


def test_latent_layers_in_company(environment):
    found = facts(
        """
        from types import SimpleNamespace as Has
        from vllm.compilation.backends import set_model_tag
        from vllm.config import CompilationConfig
        from fusion_passes.vllm.backends import any_backend
        from fusion_passes.vllm.hooks import start_up

        def is_cut(ranks, **options):
            config = CompilationConfig(mode=3, custom_passes=["all"], **options)
            for _ in range(2):
                config.set_splitting_ops_for_v1("naive")
            parallel = Has(prefill_context_parallel_size=ranks)
            whole = Has(compilation_config=config, parallel_config=parallel, attention_config=None)
            start_up.cut_at_remote_writes(whole)
            return "vllm::unified_mla_kv_cache_update" in config.splitting_ops

        draft = Has(draft_model_config=Has(use_mla=False))
        both = Has(model_config=Has(use_mla=True), speculative_config=draft)
        any_backend.get_current_vllm_config_or_none = lambda: both
        with set_model_tag("eagle_head"):
            of_draft = any_backend.Backend.__name__
        say(
            cuts=[is_cut(1), is_cut(2), is_cut(2, splitting_ops=[])],
            backends=[any_backend.Backend.__name__, of_draft],
        )
        """,
        environment,
    )
    assert found["cuts"] == [False, True, False]
    assert found["backends"] == ["FusionMlaBackend", "FusionAttentionBackend"]


def test_a_vllm_that_cannot_be_hooked_starts_unless_it_is_asked(environment):
    found = facts(
        """
        from vllm import LLM
        from vllm.config import CompilationConfig
        from fusion_passes.vllm import plugin
        plugin.register()  # Too late.
        asking = {"custom_passes": ["all"]}
        say(
            unasked=error(CompilationConfig, mode=3),
            asked=[error(CompilationConfig, **asking), error(LLM, "x", compilation_config=asking)],
        )
        """,
        {**environment, "VLLM_PLUGINS": "fusion_test_host"},
    )
    assert found["unasked"] is None
    assert all("The supported releases are 0.26, 0.35 and 0.36" in text for text in found["asked"])
