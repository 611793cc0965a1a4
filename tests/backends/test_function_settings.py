"""The caller's torch and JAX settings in a worker, and sending what a function refers to."""

import pickle
import subprocess
import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from jobs import first_is_default, statuses

import truetune as tt
from truetune.backends.function.precision import observed
from truetune.cases import torch_switches
from truetune.cases.settings import Settings
from truetune.core.dtypes import DTYPES
from truetune.keys.digest import digest

# Each line changes a setting, and the expression beside it shows that setting.
CHANGES = {
    "backends.cuda.matmul.allow_tf32 = True": "backends.cuda.matmul.allow_tf32",
    "backends.cudnn.allow_tf32 = False": "backends.cudnn.allow_tf32",
    "torch.set_float32_matmul_precision('medium')": "torch.get_float32_matmul_precision()",
    "backends.fp32_precision = 'tf32'": "backends.cuda.matmul.fp32_precision",
    "backends.cuda.matmul.fp32_precision = 'tf32'": "backends.cuda.matmul.fp32_precision",
    "backends.cudnn.conv.fp32_precision = 'ieee'": "backends.cudnn.conv.fp32_precision",
    "backends.mkldnn.rnn.fp32_precision = 'bf16'": "backends.mkldnn.rnn.fp32_precision",
    "backends.cuda.matmul.allow_fp16_accumulation = True": "backends.cuda.matmul.allow_fp16_accumulation",
    "backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False, False": (
        "backends.cuda.matmul.allow_bf16_reduced_precision_reduction_split_k"
    ),
    "torch.set_flush_denormal(True)": "(torch.tensor(1e-30) * 1e-10).item()",
    "backends.cuda.enable_flash_sdp(False)": "backends.cuda.flash_sdp_enabled()",
    "backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)": "backends.cuda.fp16_bf16_reduction_math_sdp_allowed()",
    "torch._C._set_sdp_priority_order([0, 3, 2, 1])": "torch._C._get_sdp_priority_order()",
    "backends.mha.set_fastpath_enabled(False)": "backends.mha.get_fastpath_enabled()",
    "torch.use_deterministic_algorithms(True, warn_only=True)": "torch.get_deterministic_debug_mode()",
    "backends.mkldnn.deterministic = True": "backends.mkldnn.deterministic",
    "torch.set_autocast_enabled('cpu', True)": "(torch.ones(2, 2) @ torch.ones(2, 2)).dtype",
    "torch.set_autocast_dtype('cuda', torch.bfloat16)": "torch.get_autocast_dtype('cuda')",
}


@contextmanager
def switches_put_back():
    before = torch_switches.read_switches()
    try:
        yield
    finally:
        torch_switches.write_switches(before)


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    with switches_put_back():
        yield module


def names_for(torch):
    return {"torch": torch, "backends": torch.backends}


def current():
    return Settings.current((), ["torch"])


@pytest.mark.parametrize("change", CHANGES)
def test_a_switch_is_taken_from_the_caller_is_in_the_key_and_is_undone_for_the_next_call(torch, change):
    names = names_for(torch)
    try:
        plain, before = current(), eval(CHANGES[change], names)
    except AttributeError:
        pytest.skip("this release of torch lacks the switch")
    switches = torch_switches.read_switches()
    plain.apply()
    exec(change, names)
    changed, after, changed_switches = current(), eval(CHANGES[change], names), torch_switches.read_switches()

    plain.apply()
    undone = eval(CHANGES[change], names), torch_switches.read_switches()
    changed.apply()
    redone = eval(CHANGES[change], names), torch_switches.read_switches()

    assert before != after and digest(plain.key()) != digest(changed.key())
    assert (undone, redone) == ((before, switches), (after, changed_switches))


def test_torchs_defaults_give_the_key_that_stores_already_hold():
    pytest.importorskip("torch")
    code = """if True:
        import torch
        from truetune.cases.settings import Settings
        torch.set_num_threads(1)
        print(Settings.current((), ["torch"]).key())"""
    switches = {"default_dtype": "float32", "grad_enabled": True, "num_threads": 1, "cuda.matmul.allow_tf32": False}
    switches |= {f"cuda.matmul.allow_{kind}_reduced_precision_reduction": True for kind in ("fp16", "bf16")}
    switches |= {"cudnn.allow_tf32": True, "cudnn.benchmark": False, "cudnn.deterministic": False}
    switches |= {"cudnn.enabled": True, "mkldnn.enabled": True}

    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout

    assert printed.strip() == repr(((switches, ""), False))


def test_the_order_that_torch_gives_its_attention_backends_on_first_use_stays_and_changes_no_key(torch):
    torch._C._set_sdp_priority_order([1, 2, 0, 3])
    settings = current()
    settings.apply()

    torch._C._set_sdp_priority_order([3, 1, 2, 0])  # as torch does on a Hopper GPU
    settings.apply()

    assert torch._C._get_sdp_priority_order()[:4] == [3, 1, 2, 0]
    assert current().key() == settings.key()


def test_each_implementation_runs_with_the_callers_switches_and_its_own_and_none_of_the_others(torch):
    def checked(x):
        assert not torch.backends.cuda.mem_efficient_sdp_enabled() and torch.backends.cuda.flash_sdp_enabled()
        assert torch.get_float32_matmul_precision() == "highest"
        assert (x @ x).dtype == torch.bfloat16
        return x @ x

    def meddling(x, calls=[]):  # noqa: B006
        if not calls:
            checked(x)
            torch.backends.cuda.enable_flash_sdp(False)
            torch.set_float32_matmul_precision("medium")
            torch.set_autocast_enabled("cpu", False)
        calls.append(None)
        assert torch.get_float32_matmul_precision() == "medium" and not torch.is_autocast_enabled("cpu")
        return x.bfloat16() @ x.bfloat16()

    torch.backends.cuda.enable_mem_efficient_sdp(False)
    with torch.autocast("cpu"):
        result = tt.compare(checked, meddling, arguments={"x": torch.linspace(-1, 2, 64).view(8, 8)})

    assert [trial.status for trial in result.trials] == ["ok", "ok"]


TF32_ON = [
    "backends.cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('high')",
    "backends.cuda.matmul.fp32_precision = 'tf32'",
    "backends.fp32_precision = 'tf32'",
]


@pytest.mark.parametrize("change", TF32_ON)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_tolerance_sees_tf32_however_it_was_switched_on(torch, change, device):
    if "fp32_precision" in change and not hasattr(torch.backends, "fp32_precision"):
        pytest.skip("this release of torch lacks the switch")
    x = torch.rand(256, 256, generator=torch.Generator().manual_seed(0)).to(device) - 0.5
    before = torch_switches.float32_precision(True, "matmul")
    exec(change, names_for(torch))

    with observed(in_torch=True) as precision:
        y = x @ x

    is_rounded = (y - x.double() @ x.double()).abs().max() > 1e-4  # only some hardware heeds the switch
    assert (before, torch_switches.float32_precision(True, "matmul")) == ("ieee", "tf32")
    assert precision.narrowing == DTYPES["float16" if is_rounded else "float32"].tolerance


def test_a_function_may_name_an_enum_from_cpp_and_hold_a_tensor_of_any_type(torch):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    gain = torch.tensor([2.0, 4.0] * 4).to(torch.float8_e8m0fnu)

    def attention(q, other):
        assert other == SDPBackend.FLASH_ATTENTION
        with sdpa_kernel(SDPBackend.MATH):
            return torch.nn.functional.scaled_dot_product_attention(q, q, q) * gain.float()

    arguments = {"q": torch.linspace(-1, 1, 64).view(1, 2, 4, 8), "other": SDPBackend.FLASH_ATTENTION}

    result = tt.tune(tt.Job(tt.Function(attention), arguments=arguments, reference=attention))

    assert result.trials[0].status == "ok"


def test_what_cannot_be_sent_is_named_with_the_function_that_uses_it():
    state = SimpleNamespace(gain=2, locks=[threading.Lock()])

    def gain():
        return state.gain

    job = tt.Job(tt.Function(lambda x: gain() * x), arguments={"x": np.arange(4.0)})

    with pytest.raises(
        tt.InputError, match=r"cannot be sent to a worker: gain uses state\.locks\[0\], which is a lock"
    ):
        tt.tune(job)


@pytest.fixture
def jax():
    module = pytest.importorskip("jax")
    with module.enable_x64(True), module.default_matmul_precision("highest"):
        yield module


def test_jaxs_settings_hold_though_an_argument_imports_it_and_a_config_changes_them(jax):
    def scale(x, key, held, HOW):
        assert (x.dtype, held.gains[0].dtype) == (np.float64, np.float64)
        assert (jax.config.jax_default_matmul_precision, jax.config.jax_debug_infs) == ("highest", False)
        assert jax.config.jax_compilation_cache_dir
        y = (x.astype(np.float32) * np.float32(1.1)).astype(x.dtype) if HOW == "narrow" else x * held.gains[0]
        if HOW == "meddles":
            jax.config.update("jax_enable_x64", False)
            jax.config.update("jax_debug_infs", True)
        return y

    held = SimpleNamespace(gains=[jax.numpy.float64(1.1)])
    arguments = {"x": jax.numpy.linspace(1, 2, 64), "key": jax.random.key(0), "held": held}
    space = first_is_default({"HOW": ["plain", "meddles", "narrow"]})

    result = tt.tune(tt.Job(tt.Function(scale), space, arguments=arguments))

    assert statuses(result, "HOW") == {"plain": "ok", "meddles": "ok", "narrow": "wrong"}


def test_jaxs_options_reach_a_process_that_imported_it_first_and_its_defaults_keep_their_key(jax):
    code = """if True:
        import jax, pickle, sys
        from truetune.cases.settings import Settings
        print(Settings.current((), ["jax"]).key())
        pickle.load(sys.stdin.buffer)
        print(jax.numpy.zeros(1).dtype, jax.config.jax_numpy_dtype_promotion.value)"""
    with jax.numpy_dtype_promotion("strict"):
        sent = pickle.dumps(Settings.current((), ["jax"]))

    printed = subprocess.run([sys.executable, "-c", code], input=sent, capture_output=True, check=True).stdout

    assert printed.decode().splitlines() == ["(False, {'JAX_ENABLE_X64': 'False'})", "float64 strict"]
