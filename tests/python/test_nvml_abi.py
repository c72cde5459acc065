"""The simulated library under NVIDIA's own NVML client, which shares nothing with it."""

import ctypes
from concurrent.futures import ThreadPoolExecutor, wait

import pynvml as nvml
import pytest


@pytest.fixture
def start(node):
    def start(*flags):
        node.run("create", *flags)
        # Each test has its own node, and so its own copy of the library.
        nvml.nvmlLib = ctypes.CDLL(str(node.library()))
        nvml._nvmlGetFunctionPointer_cache.clear()
        nvml.nvmlInit()
        return [nvml.nvmlDeviceGetHandleByIndex(index) for index in range(nvml.nvmlDeviceGetCount())]

    return start


def error_of(call, *arguments):
    with pytest.raises(nvml.NVMLError) as raised:
        call(*arguments)
    return raised.value.value


def test_every_query_has_nvmls_types_and_layouts(node, start):
    gpu = start("--profile", "h100", "--minors", "4,2")[1]
    assert nvml.nvmlSystemGetDriverVersion() == "580.95.05"
    assert nvml.nvmlSystemGetNVMLVersion() == "13.580.95.05"
    assert nvml.nvmlSystemGetCudaDriverVersion() == nvml.nvmlSystemGetCudaDriverVersion_v2() == 13000
    assert nvml.nvmlDeviceGetName(gpu) == "NVIDIA H100 80GB HBM3"
    assert (nvml.nvmlDeviceGetIndex(gpu), nvml.nvmlDeviceGetMinorNumber(gpu)) == (1, 2)
    assert nvml.nvmlDeviceGetBrand(gpu) == nvml.NVML_BRAND_NVIDIA
    assert nvml.nvmlDeviceGetArchitecture(gpu) == nvml.NVML_DEVICE_ARCH_HOPPER
    assert nvml.nvmlDeviceGetCudaComputeCapability(gpu) == (9, 0)
    assert nvml.nvmlDeviceGetMigMode(gpu) == [nvml.NVML_DEVICE_MIG_DISABLE] * 2
    assert nvml.nvmlDeviceGetAddressingMode(gpu) == nvml.NVML_DEVICE_ADDRESSING_MODE_HMM
    for memory in (nvml.nvmlDeviceGetMemoryInfo(gpu), nvml.nvmlDeviceGetMemoryInfo(gpu, nvml.nvmlMemory_v2)):
        assert (memory.total, memory.free, memory.used) == (81559 << 20, 81559 << 20, 0)
    assert error_of(nvml.nvmlDeviceGetMemoryInfo, gpu, 1) == nvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH

    pci, uuid = nvml.nvmlDeviceGetPciInfo(gpu), nvml.nvmlDeviceGetUUID(gpu)
    assert (pci.busId, pci.bus, pci.pciDeviceId) == ("00000000:1B:00.0", 0x1B, 0x233010DE)
    assert uuid in (node.root / "proc/driver/nvidia/gpus/0000:1b:00.0/information").read_text()
    for same in (nvml.nvmlDeviceGetHandleByUUID(uuid), nvml.nvmlDeviceGetHandleByPciBusId(pci.busId)):
        assert nvml.nvmlDeviceGetIndex(same) == 1

    assert error_of(nvml.nvmlDeviceGetHandleByIndex, 2) == nvml.NVML_ERROR_INVALID_ARGUMENT
    nvml.nvmlShutdown()
    assert error_of(nvml.nvmlDeviceGetCount) == nvml.NVML_ERROR_UNINITIALIZED


def test_faults_reach_a_running_client_and_only_their_gpu(node, start):
    first, second = start("--profile", "l4", "--gpus", 2)
    assert error_of(nvml.nvmlDeviceGetMigMode, first) == nvml.NVML_ERROR_NOT_SUPPORTED
    node.run("fail", "--call", "nvmlDeviceGetPciInfo", "--with", "unknown", "--gpu", 0)
    node.run("fail", "--call", "nvmlDeviceGetName", "--with", "not-supported")
    assert error_of(nvml.nvmlDeviceGetPciInfo, first) == nvml.NVML_ERROR_UNKNOWN
    assert error_of(nvml.nvmlDeviceGetName, second) == nvml.NVML_ERROR_NOT_SUPPORTED
    assert nvml.nvmlDeviceGetPciInfo(second).bus == 0x1B
    node.run("lose", "--gpu", 1)
    assert error_of(nvml.nvmlDeviceGetPciInfo, second) == nvml.NVML_ERROR_GPU_IS_LOST

    node.run("fail", "--call", "nvmlDeviceGetName", "--with", "hang", "--gpu", 0)
    with ThreadPoolExecutor() as pool:
        name = pool.submit(nvml.nvmlDeviceGetName, first)
        hung = wait([name], timeout=0.3).not_done
        node.run("repair")
        assert hung
        assert name.result() == nvml.nvmlDeviceGetName(second) == "NVIDIA L4"


def test_xids_arrive_once_and_in_order_for_registered_gpus(node, start):
    gpus = start("--gpus", 2)
    node.run("xid", "--gpu", 1, 13)
    events = nvml.nvmlEventSetCreate()
    assert nvml.nvmlDeviceGetSupportedEventTypes(gpus[1]) & nvml.nvmlEventTypeXidCriticalError
    nvml.nvmlDeviceRegisterEvents(gpus[1], nvml.nvmlEventTypeXidCriticalError, events)
    for gpu, code in [(0, 31), (1, 48), (1, 94)]:
        node.run("xid", "--gpu", gpu, code)

    for code in (48, 94):
        event = nvml.nvmlEventSetWait_v2(events, 1000)
        assert (nvml.nvmlDeviceGetIndex(event.device), event.eventData) == (1, code)
        assert (event.eventType, event.gpuInstanceId) == (nvml.nvmlEventTypeXidCriticalError, 0xFFFFFFFF)
    assert error_of(nvml.nvmlEventSetWait_v2, events, 50) == nvml.NVML_ERROR_TIMEOUT
    nvml.nvmlEventSetFree(events)
