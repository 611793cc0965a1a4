"""What the user should know, as a kind with its values. Each kind is worded here, and code looks only at kinds.

The store keeps the names of kinds and of their values, so renaming one takes a step in `store/schema.py`.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, unique


@unique
class Kind(Enum):
    # The job, before anything runs.
    NO_OUTPUT_ARGUMENT = "No argument is a tt.Out or tt.InOut, so no output was checked."
    NO_COMMAND_OUTPUT = "The command has no output=, so no output was checked."
    UNUSED_BY_SOURCE = "{file} never mentions the parameter {name}, so it changes nothing.{hint}"
    UNUSED_BY_COMMAND = "The command never uses {{{name}}}, so it changes nothing. Pass it as an argument or in env=."
    UNUSED_BY_FUNCTIONS = "No function takes the parameter {name}, so its values all give the same op."
    OVERRIDDEN_MACRO = (
        "{file} has its own #define {name}, which overrides the parameter, so every config gets that value. "
        "Put it between #ifndef {name} and #endif."
    )
    HIDDEN_MACRO = (
        "A template in {file} or its headers has a parameter named {name}, so {name} is not "
        "defined as a macro, and the #if that tests it never sees its value. Rename one."
    )
    RAW_BYTES = (
        "{place} takes {declared}, so it gets the raw bytes of the {given} array {name}. "
        "Convert that with .astype(np.{wanted}) or, if you mean the bytes, .view."
    )
    NOT_COLUMN_MAJOR = (
        "The array {name} is not column-major, so {place} sees its axes in another order. "
        "To give both the same indices, make it with order='F' or np.asfortranarray."
    )
    KEEPS_ADDRESSES = (
        "With keeps_addresses, the checks and times hold only while the arrays stay where they were in the first call."
    )
    MAY_KEEP_ADDRESSES = (
        "The source keeps a {kept} between calls, and the checks move the arrays. "
        "If it is not made again for new addresses, pass keeps_addresses=True."
    )
    FILES_UNLISTED = "The compiler did not finish listing the files that it reads, so no stored work is reused."

    # Devices and their timers.
    THROTTLED = "The GPU was throttled by heat or power, so its times are slow and may rank wrongly."
    SHARED = "Another process is using the GPU, so its times are unreliable. Tune on an idle device."
    BUSY = "Other processes kept the CPU busy, so its times are unreliable. Tune on an idle machine."
    NO_NVML = "Throttling of the GPU would go unseen, as NVML does not answer. Install or upgrade nvidia-ml-py."
    OLD_DRIVER = (
        "A driver older than CUDA 12.5 cannot hold back all streams, so every call counts as waiting for the device."
    )
    UNGATED = "Launches wait for the device, so they were timed with the host's delays included."
    BASELINE_WAITS = (
        "The baseline waits for the device, so all were timed by the clock, with the host's delays included."
    )
    CONFIG_WAITS = "{config} waits for the device, so it was timed by the clock, with the host's delays included."
    LAUNCHER_WAITS = (
        "The launcher waits for the device, as cudaDeviceSynchronize and cudaFree do, so {which} configs were timed "
        "by the clock, with the host's delays included."
    )
    MOSTLY_IDLE = (
        "Launches this short leave the device idle most of the time, so their energy is uncertain. "
        "Use a larger workload."
    )
    DEVICE_LOST = "Device {device} was lost, and its work moved: {error}"
    NODE_LEFT_OUT = "Node {node} was left out: {reason}."
    GPU_LEFT_OUT = "A GPU of node {node} was left out: {reason}."

    # What the checks could not show.
    BLIND_TOLERANCE = (
        "The tolerance accepts {name} with {corruption}, so the pick is not verified. "
        "Tighten it to fail for a wrong output."
    )
    BLIND_COMPARE = (
        "compare accepts {name} with {corruption}, so the pick is not verified. "
        "Have it return False or raise for a wrong output."
    )
    BLIND_PROBLEM = "The problem's own check accepts {name} with {corruption}, so passing it shows little."
    DEFAULT_REFUSES = "The solution passes the problem's own check, but truetune's would refuse it: {detail}"
    DEFAULT_PASSES = "The solution fails the problem's own check, but would pass truetune's."
    DEFAULT_CANNOT_JUDGE = "Only the problem's own check has judged the solution. With truetune's, {detail}"
    CONSTANT_OUTPUT = (
        "Every expected element of {name} is the same, so many wrong kernels would pass. Use varied inputs."
    )
    INPUTS_IGNORED = (
        "The outputs stayed within the tolerance on all other inputs that were tried, so a constant would pass, and "
        "the pick is not verified. Use inputs and weights that the outputs depend on."
    )
    PARTLY_WRITTEN = "The baseline never writes {count:,} elements of {name}, so those were not compared."
    WEIGHT_UNMATCHED = "The gradient of {name} was not compared, since {config} has no weight with the same values."
    NO_ROOM_FOR_COPY = "A copy of {name} does not fit in memory, so no check changed its values or moved it."
    NO_ROOM_FOR_CHECK = "There was too little memory for the check with {check}, so it was skipped."
    NOTHING_COMPARED = "No value was compared, as every output is empty or scratch."
    VOID_CALL = "The call's inputs or outputs were empty, {filled} or NaN, so the pick is not verified."
    RETURN_VARIES = "The value that the baseline returns varies from call to call, so it was not compared."
    RETURN_UNREADABLE = (
        "The function returns a struct, or a pointer to memory of its own, which cannot be compared. So the pick is "
        "not verified. Call it from a void function that writes the values to a tt.Out, and tune that."
    )
    OUTPUT_EMPTY = "The output is empty, so comparing it proves nothing."
    OUTPUT_TOO_LONG = (
        "Only the end of so long an output is kept, so the pick is not verified. Have it written to a file."
    )
    OUTPUT_UNCHANGED = (
        "The command needs {file} to be there, and the default leaves it as it was. So a config that writes less "
        "would pass, and the pick is not verified. Start from a file that does not hold the answer."
    )
    OUTPUT_ALL_TIMES = (
        "The time pattern matches every number in the output, so none was compared and the pick is not verified. "
        "Add the words beside the time to the pattern."
    )

    # The `CAVEATS`. Each follows "The pick passes its checks, but".
    NO_ROOM_FOR_CASE = "there was too little memory to check it on {case}."
    CASE_UNCOMPARED = "its values were not compared on {case}: the baseline fails there, and there is no reference."
    BASELINE_STRAYS = "it reads or writes outside its arrays. With {check}, {detail}"
    BOTH_STRAY = "it reads or writes outside its arrays, as the baseline does. With {check}, {detail}"
    QUOTED_CAVEAT = "{clause}"

    # The baseline.
    WORKLOAD_DROPPED = "A workload was dropped, as the default cannot run it: {detail}"
    WORKLOAD_WITHOUT_PICK = "{workload} has no pick, as none of the {tried:,} configs that ran on it passed."
    NO_DEFAULT = "The space has no default, so scores are speedups over {config}."
    DEFAULT_FAILED = "The default failed, so scores are speedups over {config}."
    STAND_IN = "{config} cannot serve on {workload}, so speedups there are over {stand_in}."
    STAND_INS = "{config} cannot serve on {workload}, so speedups there are over {stand_in}. Likewise on {more:,} more."
    BY_AGREEMENT = "With no reference, outputs were compared with those of {config}, which a second config matched."
    LONE_CONFIG = "Only one config ran, and there is no reference, so its values were compared with nothing."
    LONE_FAMILY = (
        "Only one config ran, launch options aside, and there is no reference, "
        "so its values were compared with nothing."
    )
    PARTIAL_REFERENCE = "The reference does not give every output, so the others were compared with the default's."

    # The pick.
    SPLIT = "The configs do not agree. Give a reference or a default that is right, or remove the wrong configs."
    NOISY = "Samples of one config vary by {spread:.0%}, so close configs cannot be told apart. Is the device busy?"
    NOT_EXPLAINED = "There is no explanation, as truetune cannot look into this kind of op."
    NO_LAUNCHES = "The launches could not be listed. CUPTI is missing (install truetune[cuda]), or a profiler holds it."
    TOO_SHORT = "The kernel lasts only {ticks:.0f} timer ticks, too short to rank close configs. Use a larger workload."
    MOST_FAILED = (
        "The verdict rests on only {measured}, as {failed:,} of the {tried:,} that were tried never ran to an end. "
        "Mend their cause, or leave them out of the space."
    )
    MOST_UNTRIED = (
        "The verdict rests on only {measured}, and most of the space was not tried. Raise the budget or the time limit."
    )
    BEST_TOO_SLOW = (
        "{config} has the best score, {score:.3f}, but takes {slowdown:.1%} longer than the default on {workload}. "
        "The greatest slowdown allowed is {allowed:.1%}."
    )
    BEST_UNEVEN = (
        "{config} has the best score, {score:.3f}, but its losses cancel its gains: "
        "the geometric mean of its speedups is {mean:.3f}."
    )
    DEFAULT_TOO_SLOW = "No saving over the default was proved, but the default is slower than max_slowdown allows."
    AT_AN_EDGE = "The pick is at the edge of the space: {edges} of its values. A wider range may hold a {better} one."
    UNSERVED = (
        "No config was found right on {workloads}, which was not tuned. An export refuses such sizes. "
        'If the op does not take them, add a rule such as "n % 4 == 0".'
    )
    ENERGY_HOPELESS = (
        "The energy of {count:,} slower configs was not measured, as each would have to draw under {needed:.0f} W, "
        "and the best draw {least:.0f} W or more."
    )
    ENERGY_OUT_OF_TIME = "The energy of {count:,} slower configs was not measured, as the time limit was reached."
    NO_METRIC = "{config} has no {name}: {error}"

    # Stored work.
    OTHER_VERSION = "No stored trial was reused, as another version of truetune stored them."
    JOB_CHANGED = "No stored trial was reused, as {parts} changed."
    UNSEEDED = (
        "No stored trial was reused, as {parts} changed. "
        "The inputs are unseeded: arguments gives other values on each call. Seed its random numbers."
    )
    PERHAPS_UNSEEDED = (
        "No stored trial was reused, as {parts} changed. If the inputs are random and unseeded, seed them."
    )
    STORED_PICK_FAILS = "The job was tuned again, as the stored pick ({config}) now fails its check: {detail}"
    STORED_CONFIG_FAILS = "The job was tuned again, as a stored config ({config}) now fails its check: {detail}"
    STORED_BASELINE_FAILS = (
        "The job was tuned again, as {config} gives the output that others are compared with, but now fails: {detail}"
    )
    RIVAL_FAILS = "{config} now fails ({status}): {detail}"
    PICK_SLOWER = "The pick takes {now}, and took {then} when it was tuned."
    PICK_SLOWER_ON = "The pick takes {now} on {workload}, and took {then} when it was tuned."
    SOURCE_UNKNOWN = "An older truetune stored this pick, so it is not known whether the source has changed since."
    QUOTED = "{sentence}"  # as an older release stored it

    # Other tuners' files.
    FILE_CUT_OFF = (
        "The file was cut off in mid-write. Its whole entries were read, and a torn last one, if any, was dropped."
    )
    FILE_WITHOUT_DEFAULT = "The file names no default, so scores are speedups over its first config, {config}."
    OTHER_OBJECTIVE = "The cache was tuned for {objective}, but its configs are ranked by time here."

    # The decorator, and Inductor.
    UNKNOWN_KEYS = "key names {names}, which {kernel} does not take. {arguments}"
    WRONG_CONFIGS = "{kernel}: {wrong} of {tried} configs fail their check {listing}"
    WRONG_CONFIGS_SKIPPED = WRONG_CONFIGS + "\nRunning {config}."
    NONE_TRUSTED = WRONG_CONFIGS + "\nNone can be trusted; running the first."
    BROKEN_CONFIGS = "{kernel}: skipped {broken} of {tried} configs {listing}"
    TUNED_UNVERIFIED = "{kernel} was tuned by time alone, so its pick is unverified: {reason}."
    RUNS_UNVERIFIED = "{kernel} runs a pick that is unverified for this call, as {reason}."
    UNTUNED = (
        "{kernel} runs its first config, since none can be checked: {reason}. "
        "With strict=False, it is tuned by time alone."
    )
    ONLY_VOID_CALLS = (
        "{kernel}: its pick is unverified, since its inputs have only been empty or constant, so its first config "
        "runs. Warm it up on real values."
    )
    TUNING_OFF = (
        "{kernel}: tuning is off, and {workload} has no pick of its own, so it runs {config}. "
        "This is said once for each kernel."
    )
    PLAIN_EVENTS = "Configs are timed with torch's plain events, since {reason}"
    STORE_UNREADABLE = "{kernel}: {error}"
    STORE_UNWRITABLE = "{kernel}: its pick will not be kept. {error}"
    RANKS_DIFFER = "{kernel}: no config passed on every rank, so each rank runs its own pick."
    TRITON_UNPATCHED = "Triton keeps its own tuner, since its launches no longer go through Autotuner.run."
    TUNER_HAS_OWN_RUN = (
        "{kernel}: its tuner, {tuner}, has a run of its own, which picks by time alone. Its configs are not checked. "
        "Have that method call super().run, or use tt.autotune."
    )
    INDUCTOR_LACKS = "{consequence}, since torch {version} has no {names}."
    INDUCTOR_UNPATCHED = "{consequence}, since the timer of torch {version} does not go through our patch."
    INDUCTOR_UNRACED = "Inductor keeps its own timer for some picks, since torch {version} times them in a new way."

    def __repr__(self) -> str:
        return f"Kind.{self.name}"


DISTURBANCES = {Kind.THROTTLED, Kind.SHARED, Kind.BUSY}
CAVEATS = {Kind.NO_ROOM_FOR_CASE, Kind.CASE_UNCOMPARED, Kind.BASELINE_STRAYS, Kind.BOTH_STRAY, Kind.QUOTED_CAVEAT}
RETUNINGS = {Kind.STORED_PICK_FAILS, Kind.STORED_CONFIG_FAILS, Kind.STORED_BASELINE_FAILS}


@dataclass(init=False)
class Notice:
    """`str` gives its sentence. A caveat is about the pick, unless its value `shipped` names another config.

    >>> print(Notice(Kind.NO_ROOM_FOR_CASE, case="n=8"))
    The pick passes its checks, but there was too little memory to check it on n=8.
    """

    kind: Kind
    values: Mapping[str, str | float]

    def __init__(self, kind: Kind, /, **values: str | float) -> None:
        self.kind, self.values = kind, values

    def __hash__(self) -> int:
        return hash((self.kind, frozenset(self.values.items())))

    def __str__(self) -> str:
        text: str = self.kind.value.format_map(self.values)
        if self.kind not in CAVEATS:
            return text
        who = f"{self.values['shipped']}, which an export may ship," if "shipped" in self.values else "The pick"
        return f"{who} passes its checks, but {text}"


def sentences(notices: Iterable[Notice]) -> list[str]:
    """Return what the user reads, with nothing said twice."""
    return list(dict.fromkeys(map(str, notices)))
