"""What each of a record's flags means."""

FLAGS = {
    "disturbed": "another process used the GPU, or it slowed itself down",
    "unsettled": "the time was still drifting when the budget ended",
    "above_roofline": "faster than this device's measured ceilings allow; check the operator's cost",
    "interpreted": "run by an interpreter, so the time says nothing about a GPU",
    "weak": "it passed, but the check could have missed a fault; a note says why",
    "unchecked": "timed without a reference, so nothing says that its result is right",
    "host_bound": "the caller waits over twice as long as the device works",
    "power_capped": "the GPU lowered its clock to stay within its power limit",
    "reuses_output": "each call overwrites the last one's output, which peak memory leaves out",
    "emulated": "the numerics of other hardware, reproduced on this one",
}
# These put a case's time or its pass in doubt. The rest describe a sound measurement.
WARNINGS = ("disturbed", "unsettled", "above_roofline", "interpreted", "weak", "unchecked")
