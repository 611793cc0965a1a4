"""What can be known of a deadline twin with no GPU: its logic in one thread, that it assembles, and what it refuses."""

import random
import re
from pathlib import Path

import nvidia_tools
import one_thread
import pytest

from truetune import InputError
from truetune.backends.cuda.twin import DEADLINE_SYMBOL, instrument, uses_variables

RUNAWAYS = (Path(__file__).parents[1] / "runaways.cu").read_text()
STOPPABLE = [name for name in re.findall(r"^KERNEL\((\w+)\)", RUNAWAYS, re.MULTILINE) if name != "counted_barrier"]
NEVER = 2**64 - 1


def kernel(body, directives="", before=""):
    return f""".version 8.0\n.target sm_90\n.address_size 64\n{before}
.visible .entry k() {directives} {{ .reg .pred %p<9>; .reg .b32 %r<9>; .reg .b64 %rd<9>;\n{body}\nret; }}"""


def assembled(ptx, *flags):
    process = nvidia_tools.assemble(ptx, *flags)
    assert process.returncode == 0, process.stderr
    return process.stderr


def loop(bits, sign, relation, start, step, bound, extra=""):
    """Return a loop that counts its turns in %r3."""
    counter, end = ("%r1", "%r2") if bits == 32 else ("%rd1", "%rd2")
    return f"""mov.u{bits} {counter}, {start}; mov.u{bits} {end}, {bound}; mov.u32 %r3, 0;
HEAD: add.s32 %r3, %r3, 1; {extra} add.s{bits} {counter}, {counter}, {step};
setp.{relation}.{sign}{bits} %p1, {counter}, {end}; @%p1 bra HEAD;"""


def test_a_twin_in_time_takes_exactly_the_turns_of_the_original():
    rng = random.Random(0)
    ended = 0
    for _ in range(120):
        bits, step = rng.choice([32, 64]), rng.choice([1, 3, 4, 1000]) * rng.choice([1, -1])
        relation = rng.choice(["ne", "lt" if step > 0 else "gt"] * 3 + ["le", "ge"])
        distance = step * rng.choice([-2, 0, 1, 2, 511, 512, 513, 1100]) + (relation != "ne") * rng.randint(-1, 1)
        start = rng.choice([0, 2 ** (bits - 1)]) + rng.choice([-5, 5, -distance, -distance // 2, -distance - step])
        extra = rng.choice(["", "", "", f"add.s{bits} %r2, %r2, 1;".replace("%r", "%r" if bits == 32 else "%rd")])
        ptx = kernel(loop(bits, rng.choice("su"), relation, start, step, start + distance, extra))
        expected, _, took_ns = one_thread.run(ptx, NEVER, 7000)
        if took_ns < 7000:
            ended += 1
            registers, words, _ = one_thread.run(instrument(ptx, "k"), NEVER, 30_000)

            del expected["%globaltimer"]
            assert {name: registers[name] for name in expected} == expected
            assert words[2] == 0
    assert ended > 60


@pytest.mark.parametrize(
    ("declared", "body", "uses"),
    [
        ("", "ld.global.u32 %r1, [%rd1]; st.global.u32 [%rd1], %r1;", False),
        (".global .align 1 .b8 tag[1]; // tag", "", False),
        (".const .align 4 .b8 table[8];", "ld.const.u32 %r1, [table];", False),
        (".global .align 4 .u32 ready;", "st.global.u32 [ready], 1;", True),
        (".visible .global .align 4 .b8 _Z5table[2][4] = {{1}, {2}};", "mov.u64 %rd1, _Z5table;", True),
        (".global .attribute(.managed) .align 4 .u32 ready = 1;", "ld.global.u32 %r1, [ready];", True),
    ],
)
def test_a_kernel_can_keep_something_between_launches_only_in_a_variable_that_it_uses(declared, body, uses):
    assert uses_variables(kernel(body, before=declared)) == uses


ENDLESS = {
    "counted": loop(32, "s", "lt", 0, 1, 2**31 - 1),
    "counted down": loop(64, "s", "ne", 2**62, -4, 0),
    "unconditional": "A: bra.uni A;",
    "negated": "mov.pred %p1, 0; A: @!%p1 bra A;",
    "two blocks": "bra B; A: mov.u32 %r1, 0; B: bra A;",
    "nested": f"A: {loop(32, 'u', 'lt', 0, 1, 500)} bra A;",
}


@pytest.mark.parametrize("body", ENDLESS.values(), ids=ENDLESS)
def test_an_endless_loop_stops_soon_after_the_limit_and_raises_the_flag(body):
    twin = instrument(kernel(body), "k")

    _, words, took_ns = one_thread.run(twin, 5000, 40_000)

    assert 5000 < took_ns < 25_000
    assert words[2] == 1
    assembled(twin)


@pytest.mark.parametrize(("age_ns", "late"), [(2000, True), (500, False), (-2000, False)])
def test_a_block_is_late_by_the_start_of_the_first(age_ns, late):
    start_ns = one_thread.BOOT_NS - age_ns

    registers, words, _ = one_thread.run(instrument(kernel("mov.u32 %r1, 7;"), "k"), 1000, 100, start_ns)

    assert words == [1000, start_ns, late]
    assert ("%r1" in registers) != late


@pytest.mark.parametrize("flags", [["-lineinfo"], ["-G"]], ids=" ".join)
def test_the_twins_of_runaway_kernels_assemble(flags):
    ptx = nvidia_tools.to_ptx(RUNAWAYS, *flags, arch="75")

    for name in STOPPABLE:
        twin = instrument(ptx, name, threads=256)
        assembled(twin, "--entry", name)
        assert f".visible .global .align 8 .u64 {DEADLINE_SYMBOL}[3];" in twin
        assert name == "no_loop" or twin.count("%globaltimer") > 1, name
    assert instrument(ptx, "counted_barrier") is None


def test_the_twin_of_a_cub_kernel_assembles_with_the_same_shared_memory():
    source = (Path(__file__).parents[2] / "examples" / "fused" / "fused.cu").read_text()
    ptx = nvidia_tools.to_ptx(source, "-DTHREADS=1024", "-DITEMS=2", "-DBITS=4", "-DSCAN=2", "-DREUSE=1")

    reports = [assembled(text) for text in (ptx, instrument(ptx, "fused", threads=1024))]

    assert len({re.search(r"(\d+) bytes smem", report)[1] for report in reports}) == 1


@pytest.mark.parametrize(
    "instruction",
    [
        "bar.sync 1;",
        "bar.sync 0, 64;",
        "barrier.cta.sync.aligned %r1;",
        "bar.arrive 0, 64;",
        "bar.red.popc.u32 %r1, 0, 64, %p1;",
        "barrier.cluster.arrive;",
        "mov.u32 %r1, %cluster_ctarank;",
        "ld.shared::cluster.u32 %r1, [%r2];",
        "{ WAIT: mbarrier.try_wait.parity.shared::cta.b64 %p1, [%r1], 0; @!%p1 bra WAIT; }",
        "wgmma.fence.sync.aligned;",
        "cp.async.bulk.commit_group;",
        "setmaxnreg.inc.sync.aligned.u32 232;",
        "call.uni (result), cudaLaunchDeviceV2, (first, second);",
    ],
)
def test_what_an_exit_would_not_release_is_refused_only_where_the_kernel_reaches_it(instruction):
    helper = f".func helper() {{ {instruction} ret; }}"

    assert instrument(kernel(instruction), "k") is None
    assert instrument(kernel("call.uni helper, ();", before=helper), "k") is None
    assert instrument(kernel("call %rd1, (), prototype;", before=helper), "k") is None
    assert instrument(kernel(f"// {instruction}", before=helper), "k") is not None


COMPILED = r"""
#include <cooperative_groups.h>
namespace cg = cooperative_groups;
#define KERNEL(name) extern "C" __global__ void name(int *p, int n)
KERNEL(grid_sync) { cg::this_grid().sync(); }
extern "C" __global__ void __cluster_dims__(2, 1, 1) clustered(int *p) { *p = 1; }
KERNEL(cluster_mbarrier_wgmma) { for (int i = 0; i < n; i++) printf("} bar.sync 1; %d", __syncthreads_count(p[i])); }
KERNEL(tiles) { auto tile = cg::tiled_partition<8>(cg::this_thread_block()); while (tile.any(p[n--])) tile.sync(); }
KERNEL(copies) {
    for (int i = 0; i < n; i++) asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(4 * i), "l"(p + i));
}
__device__ __noinline__ int up(int *p) { int i = 0; while (p[i]) i++; return i; }
__device__ __noinline__ int down(int *p) { int i = 0; while (p[i]) i--; return i; }
__device__ int (*table[])(int *) = {up, down};
KERNEL(pointers) { *p = table[n](p); }
KERNEL(jumps) { asm volatile("{ T: .branchtargets A, B; A: brx.idx %0, T; B: }" :: "r"(n)); }
KERNEL(hungry) {
    int x[120];
#pragma unroll
    for (int j = 0; j < 120; j++) x[j] = p[j];
    for (int i = 0; i < n; i++)
#pragma unroll
        for (int j = 0; j < 120; j++) x[j] = x[j] * x[(j + 7) % 120] + i;
#pragma unroll
    for (int j = 0; j < 120; j++) p[j] = x[j];
}
"""


@pytest.fixture(scope="module")
def compiled():
    return nvidia_tools.to_ptx(COMPILED)


@pytest.mark.parametrize("name", ["grid_sync", "clustered"])
def test_grid_sync_and_clusters_are_refused(compiled, name):
    assert instrument(compiled, name) is None


@pytest.mark.parametrize("name", ["cluster_mbarrier_wgmma", "tiles", "copies", "pointers", "jumps"])
def test_names_tiles_copies_and_indirect_jumps_do_not_stand_in_the_way(compiled, name):
    twin = instrument(compiled, name)

    assembled(twin, "--entry", name)
    assert twin.count("%globaltimer") > 1


@pytest.mark.parametrize(
    ("directive", "caps", "most"),
    [
        ("", {"threads": 1024}, 64),
        (".maxnreg 200", {"threads": 640}, 96),
        (".maxnreg 200", {"threads": 1024}, 64),
        (".maxnreg 72", {"threads": 128}, 72),
        (".reqntid 1024, 1, 1", {"threads": 1024}, 64),
    ],
)
def test_the_twin_keeps_to_the_registers_that_its_block_allows(compiled, directive, caps, most):
    def registers(**caps):
        ptx = re.sub(r"\.entry hungry\([^)]*\)", rf"\g<0> {directive * bool(caps)}", compiled)
        return int(re.search(r"Used (\d+) reg", assembled(instrument(ptx, "hungry", **caps), "--entry", "hungry"))[1])

    assert registers(**caps) <= most < registers()


def test_an_unknown_kernel_is_named():
    with pytest.raises(InputError, match="no kernel named kk"):
        instrument(kernel(""), "kk")
