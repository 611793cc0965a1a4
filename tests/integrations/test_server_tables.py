"""examples/moe/server.py, on a small server that finds and loads its tables as SGLang does."""

import json
import sys
from pathlib import Path

import pytest
from jobs import EXAMPLES

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")

SHIPPED = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 16, "BLOCK_SIZE_K": 16, "GROUP_SIZE_M": 1}
UTILS = "sglang/srt/layers/moe/moe_runner/triton_utils"
SERVER = {
    "sglang/srt/runtime_context.py": "from unittest.mock import Mock as get_context",
    "sglang/srt/layers/moe/moe_runner/__init__.py": "MoeRunnerConfig = dict",
    f"{UTILS}/fused_moe_triton_config.py": """
import json, os, pathlib

def get_config_file_name(E, N, dtype, block_shape, per_channel, down_moe):
    return f"E={E}{'_down' if down_moe else ''}.json"

def get_moe_configs(E, N, dtype, block_n, block_k, per_channel, down_moe):
    name = get_config_file_name(E, N, dtype, None, per_channel, down_moe)
    (path,) = pathlib.Path(os.environ["SGLANG_MOE_CONFIG_DIR"]).glob(f"configs/*/{name}")
    return {int(size): config for size, config in json.loads(path.read_text()).items()}
""",
    f"{UTILS}/__init__.py": """
import contextlib, time, layer
from .fused_moe_triton_config import get_config_file_name, get_moe_configs

def try_get_optimal_moe_config(w1, w2, top_k, dtype, M, **_):
    up, down = (get_moe_configs(w1[0], 0, dtype, 0, 0, False, is_down)[M] for is_down in (False, True))
    return up, (down, None)

@contextlib.contextmanager
def override_config(up, down):
    global is_shipped
    is_shipped = up["BLOCK_SIZE_K"] == 16
    yield

def fused_experts(x, w1, w2, routing, settings, **_):
    time.sleep(0.004 if is_shipped == (len(x) > 2) else 0)  # the shipped table is the best only for the fewest tokens
    return layer.reference(x, w1, w2, *routing[:2]).to(x.dtype)
""",
    f"{UTILS}/configs/triton_1_0_0/E=2.json": json.dumps(dict.fromkeys([2, 4, 9999], SHIPPED)),
    f"{UTILS}/configs/triton_1_0_0/E=2_down.json": json.dumps(dict.fromkeys([2, 4, 9999], SHIPPED | {"USE_TMA": True})),
    f"{UTILS}/configs/triton_1_0_0/E=64.json": "{}",
}


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES / "moe")
    monkeypatch.setenv("SGLANG_MOE_CONFIG_DIR", "tables")
    import server

    yield server
    for name in [each for each in sys.modules if each.partition(".")[0] in ("server", "servers", "layer", "sglang")]:
        del sys.modules[name]


def test_only_an_entry_that_is_beaten_changes_and_the_other_tables_stay_in_force(script, tmp_path, monkeypatch, capsys):
    for name, text in SERVER.items():
        (path := tmp_path / "site" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setitem(script.PARAMETERS, "BLOCK_SIZE_M", [64])  # which the rules allow for any number of tokens
    flags = "--experts 2 --n 8 --hidden 8 --budget 2 --seed 0 --time-limit 0 --model org/name"
    monkeypatch.setattr(sys, "argv", ["server.py", "sglang", *flags.split()])

    script.main()

    folder = Path("tables/configs", f"triton_{triton.__version__.replace('.', '_')}")
    up, down = (json.loads((folder / name).read_text()) for name in ("E=2.json", "E=2_down.json"))
    assert (up["2"], up["9999"], down["2"]) == (SHIPPED, SHIPPED, SHIPPED | {"USE_TMA": True})
    assert up["4"]["BLOCK_SIZE_K"] >= 64 and "implementation" not in up["4"] and up["4"].items() <= down["4"].items()
    assert Path("tables/configs/triton_1_0_0/E=64.json").is_file()
    start = "python -m sglang.launch_server --model-path org/name --moe-runner-backend triton"
    assert capsys.readouterr().out.endswith(f"    SGLANG_MOE_CONFIG_DIR={tmp_path / 'tables'} {start}\n")


def test_a_table_that_is_replaced_is_kept(script):
    (path := Path("t.json")).write_text('{"1": {"mine": 1}}')

    for value in (2, 2, 3):
        script.write_tables([path], {1: [{"mine": value}]})

    assert [json.loads(each.read_text())["1"]["mine"] for each in sorted(Path().glob("t.*"))] == [3, 1, 2]


@pytest.mark.parametrize("block", [32, 128])
def test_no_tile_spans_two_scales_and_the_fp8_reference_would_show_one_that_did(script, block):
    layer = script.Layer(2, 256, 256, 2, torch.bfloat16, script.FP8, (block, block))
    given, (rtol, atol) = layer.arguments(8, seed=0), layer.fp8_tolerance
    first_of_two = given["w2_scale"][..., ::2].repeat_interleave(2, -1)

    right, wrong = layer.fp8_reference(**given), layer.fp8_reference(**given | {"w2_scale": first_of_two})

    assert max(script.space_for(script.SERVERS["sglang"](layer)).parameters["BLOCK_SIZE_K"]) == block
    assert not torch.allclose(wrong, right, rtol, atol)
