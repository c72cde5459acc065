"""The simulated library under NVIDIA's own NVML client, which shares nothing with it."""

import ctypes
import subprocess
import sys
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


def test_each_xid_has_the_events_and_the_recovery_action_of_the_real_driver(node, start):
    (gpu,) = start("--gpus", 1)
    xid, unavailable, action = (
        nvml.nvmlEventTypeXidCriticalError,
        nvml.nvmlEventTypeGpuUnavailableError,
        nvml.nvmlEventTypeGpuRecoveryAction,
    )
    events = nvml.nvmlEventSetCreate()
    nvml.nvmlDeviceRegisterEvents(gpu, xid | unavailable | action, events)
    for code, kinds in [
        (149, [xid]),
        (154, [action]),
        (48, [xid, action]),
        (119, [unavailable, action]),
        (120, [action]),
        (140, [action]),
        (143, [action]),
    ]:
        node.run("xid", "--gpu", 0, code)
        assert [nvml.nvmlEventSetWait_v2(events, 1000).eventType for _ in kinds] == kinds
        assert error_of(nvml.nvmlEventSetWait_v2, events, 10) == nvml.NVML_ERROR_TIMEOUT
        (field,) = nvml.nvmlDeviceGetFieldValues(gpu, [nvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])
        assert (field.nvmlReturn, field.value.uiVal) == (nvml.NVML_SUCCESS, action in kinds)
        node.run("repair")
    assert nvml.nvmlDeviceGetEccMode(gpu) == [1, 1]
    nvml.nvmlEventSetFree(events)


def test_partitions_are_made_listed_and_destroyed_by_the_hardwares_rules(node, start):
    (gpu,) = start("--profile", "h100", "--gpus", 1)
    assert nvml.nvmlDeviceSetMigMode(gpu, nvml.NVML_DEVICE_MIG_ENABLE) == nvml.NVML_SUCCESS
    profile = nvml.nvmlDeviceGetGpuInstanceProfileInfo(gpu, nvml.NVML_GPU_INSTANCE_PROFILE_3_SLICE, version=1)
    assert (profile.id, profile.sliceCount, profile.instanceCount) == (9, 3, 2)
    assert (profile.multiprocessorCount, profile.jpegCount, profile.memorySizeMB) == (60, 3, 40448)
    placements, count = (nvml.c_nvmlGpuInstancePlacement_t * 2)(), ctypes.c_uint(2)
    nvml.nvmlDeviceGetGpuInstancePossiblePlacements(gpu, profile.id, placements, ctypes.byref(count))
    assert [(placement.start, placement.size) for placement in placements] == [(0, 4), (4, 4)]

    create = (nvml.nvmlDeviceCreateGpuInstanceWithPlacement, gpu, profile.id, ctypes.byref(placements[1]))
    instance = create[0](*create[1:])
    assert error_of(*create) == nvml.NVML_ERROR_INSUFFICIENT_RESOURCES
    info = nvml.nvmlGpuInstanceGetInfo(instance)
    assert (info.id, info.profileId, info.placement.start) == (2, 9, 4)

    two = nvml.nvmlGpuInstanceGetComputeInstanceProfileInfo(instance, 1, 0, version=1)
    compute = nvml.nvmlGpuInstanceCreateComputeInstance(instance, two.id)
    assert (two.sliceCount, nvml.nvmlComputeInstanceGetInfo(compute).profileId) == (2, two.id)
    device = nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, 0)
    assert (nvml.nvmlDeviceGetGpuInstanceId(device), nvml.nvmlDeviceGetComputeInstanceId(device)) == (2, 0)
    attributes = nvml.nvmlDeviceGetAttributes(device)
    assert (attributes.computeInstanceSliceCount, attributes.multiprocessorCount) == (2, 40)
    assert nvml.nvmlDeviceGetName(device).endswith("MIG 2c.3g.40gb")
    access = node.root / "proc/driver/nvidia/capabilities/gpu0/mig/gi2/ci0/access"
    assert access.read_text().startswith("DeviceFileMinor: 22\n")

    node.run("busy", "--gpu", 0, "--instance", 2)
    assert [process.gpuInstanceId for process in nvml.nvmlDeviceGetComputeRunningProcesses(gpu)] == [2]
    assert error_of(nvml.nvmlComputeInstanceDestroy, compute) == nvml.NVML_ERROR_IN_USE
    node.run("repair")
    assert error_of(nvml.nvmlGpuInstanceDestroy, instance) == nvml.NVML_ERROR_IN_USE
    assert error_of(nvml.nvmlDeviceSetMigMode, gpu, 0) == nvml.NVML_ERROR_IN_USE
    nvml.nvmlComputeInstanceDestroy(compute)
    nvml.nvmlGpuInstanceDestroy(instance)
    assert not access.parent.parent.exists()


def test_a_mode_change_is_refused_while_another_client_is_attached(node, start):
    (gpu,) = start("--profile", "h100", "--gpus", 1)
    client = f"import ctypes; ctypes.CDLL('{node.library()}').nvmlInit_v2(); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", client], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        refusal = nvml.nvmlDeviceSetMigMode(gpu, 1), nvml.nvmlDeviceGetMigMode(gpu)
        other.communicate(b"\n")
    assert refusal == (nvml.NVML_ERROR_IN_USE, [0, 1])
    assert (nvml.nvmlDeviceSetMigMode(gpu, 1), nvml.nvmlDeviceGetMigMode(gpu)) == (0, [1, 1])


def test_an_a100_changes_its_mode_at_a_reset_and_keeps_it_across_a_reboot(node, start):
    (gpu,) = start("--profile", "a100", "--gpus", 1)
    assert nvml.nvmlDeviceSetMigMode(gpu, 1) == nvml.NVML_ERROR_RESET_REQUIRED
    assert nvml.nvmlDeviceGetMigMode(gpu) == [0, 1]
    node.run("repair")
    node.run("reboot")
    assert nvml.nvmlDeviceGetMigMode(gpu) == [1, 1]


def test_the_fabric_has_nvmls_layouts_and_follows_changes(node, start):
    (gpu,) = start("--profile", "gb200", "--gpus", 1)
    node.run("fabric", "ready", "--cluster", 258, "--clique", 7)
    info = nvml.c_nvmlGpuFabricInfo_v2_t()
    nvml.nvmlDeviceGetGpuFabricInfoV(gpu, ctypes.byref(info))
    assert (info.state, info.status, info.cliqueId) == (nvml.NVML_GPU_FABRIC_STATE_COMPLETED, 0, 7)
    assert bytes(info.clusterUuid) == bytes(14) + b"\x01\x02"

    # The client's first layout gives the UUID 80 bytes. In nvml.h it is the second one's middle.
    first = ctypes.create_string_buffer(28)
    nvml.nvmlDeviceGetGpuFabricInfo(gpu, first)
    assert first.raw[:25] == bytes(info)[4:29]

    node.run("fabric", "starting")
    nvml.nvmlDeviceGetGpuFabricInfoV(gpu, ctypes.byref(info))
    assert info.state == nvml.NVML_GPU_FABRIC_STATE_IN_PROGRESS


def test_the_compute_mode_is_shared_with_others_and_lost_at_a_reboot(node, start):
    first, second = start("--gpus", 2)
    nvml.nvmlDeviceSetComputeMode(first, nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS)
    node.run("settings", "--gpu", 1, "--compute-mode", "prohibited")
    assert nvml.nvmlDeviceGetComputeMode(first) == nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
    assert nvml.nvmlDeviceGetComputeMode(second) == nvml.NVML_COMPUTEMODE_PROHIBITED
    assert error_of(nvml.nvmlDeviceSetComputeMode, first, 4) == nvml.NVML_ERROR_INVALID_ARGUMENT
    node.run("reboot")
    assert nvml.nvmlDeviceGetComputeMode(first) == nvml.NVML_COMPUTEMODE_DEFAULT


def test_a_bridge_joins_neighbours_only(start):
    gpus = start("--profile", "a30", "--gpus", 3)
    assert [nvml.nvmlDeviceGetNvLinkState(gpu, 0) for gpu in gpus] == [1, 1, 0]
    assert nvml.nvmlDeviceGetNvLinkRemoteDeviceType(gpus[0], 0) == nvml.NVML_NVLINK_DEVICE_TYPE_GPU
    assert nvml.nvmlDeviceGetNvLinkRemotePciInfo(gpus[0], 0).busId == nvml.nvmlDeviceGetPciInfo(gpus[1]).busId
    reach = [nvml.nvmlDeviceGetP2PStatus(gpus[0], peer, nvml.NVML_P2P_CAPS_INDEX_NVLINK) for peer in gpus[1:]]
    assert reach == [nvml.NVML_P2P_STATUS_OK, nvml.NVML_P2P_STATUS_NOT_SUPPORTED]


def test_a_load_shows_in_memory_utilization_and_processes(node, start):
    (gpu,) = start("--gpus", 1)
    assert nvml.nvmlDeviceGetNvLinkRemoteDeviceType(gpu, 0) == nvml.NVML_NVLINK_DEVICE_TYPE_SWITCH
    for pid in (7, 8):
        node.run("busy", "--gpu", 0, "--pid", pid, "--memory", 100 * pid, "--utilization", 30)
    processes = nvml.nvmlDeviceGetComputeRunningProcesses(gpu)
    assert [(process.pid, process.usedGpuMemory >> 20) for process in processes] == [(7, 700), (8, 800)]
    assert nvml.nvmlDeviceGetMemoryInfo(gpu).used == 1500 << 20
    rates = nvml.nvmlDeviceGetUtilizationRates(gpu)
    assert (rates.gpu, rates.memory) == (60, 30)
