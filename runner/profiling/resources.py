"""What the CUDA driver knows of a launch that the profiler's trace does not: the SM's limits, and local memory."""

import warnings
from typing import Any

import torch

from runner.checking.subject import Subject
from runner.errors import one_line
from runner.measure.spec import synchronize
from runner.plan.trees import Tree
from runner.profiling.occupancy import Limits, occupancy

ATTRIBUTES = (  # in the order of the fields of Limits
    "MULTIPROCESSOR_COUNT",
    "MAX_THREADS_PER_MULTIPROCESSOR",
    "MAX_BLOCKS_PER_MULTIPROCESSOR",
    "MAX_REGISTERS_PER_MULTIPROCESSOR",
    "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR",
    "RESERVED_SHARED_MEMORY_PER_BLOCK",
)


def add_resources(launches: list[Tree], subject: Subject) -> list[str]:
    """Give each kernel its occupancy and its local memory. Gives notes on what cannot be known."""
    if torch.version.hip:
        return ["no occupancy and no spills: they are read from NVIDIA's driver"]
    from cuda.bindings import driver

    names = (getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}") for name in ATTRIBUTES)
    limits = Limits(*(_ask(driver.cuDeviceGetAttribute, name, subject.device.index) for name in names))
    kernels = [launch for launch in launches if "registers" in launch]
    for launch in kernels:
        launch |= occupancy(launch, limits)
    try:
        local = _local_memory(driver, _captured(subject))
    except RuntimeError as error:
        return [f"no spills: they are read from a CUDA graph of the call ({one_line(error.__context__ or error)})"]
    for launch in kernels:
        launch["local_bytes"] = local.get((launch["name"], *launch["grid"], *launch["block"]))
    return []


def _ask(function: Any, *arguments: Any) -> Any:
    status, value, *_ = function(*arguments)
    if status:
        raise RuntimeError(f"{function.__name__} gives {status.name}")
    return value


def _captured(subject: Subject) -> torch.cuda.CUDAGraph:
    """The graph is never replayed. A backward runs on its forward's stream, so both use the one that is captured."""
    graph, stream = torch.cuda.CUDAGraph(keep_graph=True), torch.cuda.Stream(subject.device)
    synchronize(subject.device)
    with torch.cuda.stream(stream), warnings.catch_warnings(action="ignore"):
        subject.stage(0).run()  # a library may set itself up for each new stream
        call = subject.stage(0)
        with torch.cuda.graph(graph, stream=stream):
            call.run()
    return graph


def _local_memory(driver: Any, graph: torch.cuda.CUDAGraph) -> dict[tuple[Any, ...], int]:
    """A thread's bytes, by each kernel's name, grid and block."""
    handle, attribute = graph.raw_cuda_graph(), driver.CUfunction_attribute
    found: dict[tuple[Any, ...], int] = {}
    for node in _ask(driver.cuGraphGetNodes, handle, driver.cuGraphGetNodes(handle)[2]) or ():
        if _ask(driver.cuGraphNodeGetType, node) == driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL:
            parameters = _ask(driver.cuGraphKernelNodeGetParams, node)
            function = parameters.func if int(parameters.func) else _ask(driver.cuKernelGetFunction, parameters.kern)
            name = _ask(driver.cuFuncGetName, function).decode()
            sizes = [getattr(parameters, f"{what}Dim{axis}") for what in ("grid", "block") for axis in "XYZ"]
            local = _ask(driver.cuFuncGetAttribute, attribute.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, function)
            found |= dict.fromkeys([(name, *sizes), (torch._C._demangle(name), *sizes)], local)
    return found
