"""What becomes of each public name in `torch.cuda`. The patches, a test and the manual's table all read this."""

from __future__ import annotations

from typing import Literal, NamedTuple

from torchferry.cuda.tensors.legacy_types import TYPE_NAMES


class Group(NamedTuple):
    verdict: Literal["honoured", "harmless", "refused"]
    # own: answered for the script's own code alone. handed: also for a library whose own call fails.
    # everyone: for all callers. nothing: returns None. elsewhere: another module patches it.
    # as-is: torch's own behaviour suits.
    how: Literal["own", "handed", "everyone", "nothing", "elsewhere", "as-is", "refuse"]
    names: str
    behaviour: str
    way_round: str = ""


_STORAGES = " ".join(name.replace("Tensor", "Storage") for name in TYPE_NAMES)
_GRAPH_EVENTS = "capture_start capture_end instantiate replay_start replay_end destroy"

GROUPS = (
    Group(
        "honoured",
        "own",
        "is_available device_count is_initialized init is_bf16_supported is_tf32_supported get_arch_list "
        "can_device_access_peer",
        "The script's own code sees CUDA, without TF32",
    ),
    Group(
        "honoured",
        "own",
        "get_device_name get_device_properties get_device_capability",
        "The real device's name and memory; compute capability 8.0 is a stand-in",
    ),
    Group(
        "honoured",
        "handed",
        "current_device set_device device device_of",
        "Each index is a GPU of its own",
    ),
    Group(
        "honoured",
        "everyone",
        "manual_seed manual_seed_all seed seed_all initial_seed get_rng_state get_rng_state_all set_rng_state "
        "set_rng_state_all",
        "Each GPU has a generator of its own",
    ),
    Group("honoured", "elsewhere", "default_generators", "Each GPU has a generator of its own"),
    Group(
        "honoured",
        "handed",
        "synchronize Event Stream StreamContext stream current_stream default_stream set_stream "
        "is_current_stream_capturing",
        "Work runs in order on one queue; events measure real time",
    ),
    Group(
        "honoured",
        "handed",
        "memory_allocated memory_reserved memory_cached max_memory_allocated max_memory_reserved max_memory_cached "
        "device_memory_used mem_get_info memory_stats memory_stats_as_nested_dict memory_summary empty_cache "
        "reset_peak_memory_stats reset_max_memory_allocated reset_max_memory_cached set_per_process_memory_fraction "
        "get_per_process_memory_fraction",
        "Real memory figures; on the CPU, the process's resident memory. What is free is what the budget leaves",
    ),
    Group("honoured", "elsewhere", " ".join(TYPE_NAMES), "Tensors of that type on the real device"),
    Group(
        "honoured",
        "elsewhere",
        "amp.autocast amp.GradScaler amp.custom_fwd amp.custom_bwd",
        "Mixed precision on the real device",
    ),
    Group(
        "honoured",
        "elsewhere",
        "CUDAGraph graph graph_pool_handle make_graphed_callables",
        "A capture records the operators, and each replay runs them on the same memory",
    ),
    Group(
        "harmless",
        "nothing",
        "nvtx.range_push nvtx.range_pop nvtx.range_start nvtx.range_end nvtx.mark profiler.start profiler.stop "
        "profiler.init ipc_collect reset_accumulated_memory_stats reset_accumulated_host_memory_stats "
        "reset_peak_host_memory_stats set_sync_debug_mode caching_allocator_enable memory._record_memory_history "
        "memory._set_allocator_settings",
        "No effect: there is no CUDA tool or allocator to tell",
    ),
    Group(
        "harmless",
        "handed",
        "utilization memory_usage temperature power_draw clock_rate get_sync_debug_mode host_memory_stats "
        "host_memory_stats_as_nested_dict memory_snapshot list_gpu_processes get_allocator_backend "
        "caching_allocator_disabled cudart nccl.version",
        "Zero or empty, and listed as such in the summary; `cudart()` offers only the profiler's switches",
    ),
    Group(
        "harmless",
        "as-is",
        "nvtx.range profiler.profile amp.amp_definitely_not_available nccl.is_available gds.is_available "
        "has_half has_magma get_gencode_flags check_error cudaStatus "
        "CudaError DeferredCudaCallError OutOfMemoryError AcceleratorError",
        "Unchanged",
    ),
    Group(
        "refused",
        "refuse",
        "export_dot export_graph_data "
        + " ".join(f"graphs.register_graph_{event}_hook" for event in _GRAPH_EVENTS.split()),
        "Inspection of the driver's own graph",
        "Leave the call out.",
    ),
    Group(
        "refused",
        "refuse",
        "MemPool MemPoolContext HostMemPool use_mem_pool CUDAPluggableAllocator LocalizedAllocator "
        "change_current_allocator caching_allocator_alloc caching_allocator_delete memory._dump_snapshot "
        f"ComplexDoubleStorage ComplexFloatStorage {_STORAGES}",
        "Direct use of CUDA's allocator",
        "Allocate tensors in the ordinary way.",
    ),
    Group(
        "refused",
        "refuse",
        "ExternalStream get_stream_from_external execute_on_streams current_blas_handle current_solver_handle "
        "GreenContext jiterator._create_jit_fn jiterator._create_multi_output_jit_fn gds.GdsFile "
        "gds.gds_register_buffer gds.gds_deregister_buffer tunable.enable",
        "Direct use of the CUDA driver or its libraries",
        "Use torch's own operators.",
    ),
    Group(
        "refused",
        "refuse",
        "nccl.all_reduce nccl.reduce nccl.broadcast nccl.all_gather nccl.reduce_scatter comm.broadcast "
        "comm.broadcast_coalesced comm.reduce_add comm.reduce_add_coalesced comm.scatter comm.gather",
        "Copying between CUDA devices in one process",
        "Use torch.distributed or DataParallel.",
    ),
)
