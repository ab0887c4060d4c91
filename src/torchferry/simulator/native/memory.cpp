// The device's memory, which is host memory that is counted, and pinned memory.
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include "device.h"

#pragma GCC visibility push(hidden)
namespace simulated {

int64_t in_whole_blocks(size_t bytes) { return (bytes + state.block_size - 1) / state.block_size * state.block_size; }

void require_room(size_t bytes, DeviceIndex index) {
  if (state.forked) consult("forked", "", {});
  if (!state.started) consult("start", "", {});
  if (bytes >= static_cast<size_t>(state.largest_buffer)) consult("buffer", "", {static_cast<int64_t>(bytes)});
  const Memory& memory = state.memory[index];
  if (memory.limit && bytes && memory.allocated + static_cast<double>(in_whole_blocks(bytes)) > memory.limit)
    consult("memory", "", {in_whole_blocks(bytes), static_cast<int64_t>(index)});
}

struct Block {
  Block(Storage storage, Memory& memory) : host(std::move(storage)), memory(memory), bytes(in_whole_blocks(host.nbytes())) {
    const int64_t now = memory.allocated += bytes;
    if (now > memory.peak) memory.peak = now;
    if (now > memory.high_water) memory.high_water = now;
    memory.ever_allocated += bytes;
    memory.blocks += bytes > 0;
  }
  ~Block() {
    memory.allocated -= bytes;
    memory.blocks -= bytes > 0;
  }
  Storage host;
  Memory& memory;
  int64_t bytes;
};

DataPtr adopt(Storage host, DeviceIndex index) {
  require_room(host.nbytes(), index);
  void* data = host.mutable_data();
  auto release = [](void* block) { delete static_cast<Block*>(block); };
  return {data, new Block(std::move(host), state.memory[index]), release, Device(device_type, index)};
}

struct DeviceMemory final : Allocator {
  DataPtr allocate(size_t bytes) override {
    if (!state.available) consult("unavailable", "", {});
    require_room(bytes, current_index);
    return adopt(Storage(Storage::use_byte_size_t(), bytes, c10::GetDefaultCPUAllocator()), current_index);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} device_memory;

// Refuses a result that is too big for the device before the CPU kernel fills this machine with it.
struct HostMemory final : Allocator {
  DataPtr allocate(size_t bytes) override {
    if (served_index >= 0 && bytes >= static_cast<size_t>(state.largest_workspace)) require_room(bytes, served_index);
    return c10::GetDefaultCPUAllocator()->allocate(bytes);
  }
  DeleterFnPtr raw_deleter() const override { return c10::GetDefaultCPUAllocator()->raw_deleter(); }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} host_memory;

struct PinnedMemory final : Allocator {
  DataPtr allocate(size_t bytes) override {
    if (!state.available) consult("unavailable", "", {});
    void* data = c10::alloc_cpu(bytes);
    std::lock_guard<std::mutex> lock(mutex);
    blocks.insert(data);
    return {data, data, &release, Device(kCPU)};
  }
  static void release(void* data) {
    std::lock_guard<std::mutex> lock(mutex);
    blocks.erase(data);
    c10::free_cpu(data);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
  static inline std::mutex mutex;
  static inline auto& blocks = *new std::unordered_set<const void*>;  // never freed: tensors outlive statics
} pinned_memory;

Allocator* device_allocator() { return &device_memory; }
Allocator* host_allocator() { return &host_memory; }
Allocator* pinned_allocator() { return &pinned_memory; }

bool is_pinned(const void* data) {
  std::lock_guard<std::mutex> lock(PinnedMemory::mutex);
  return PinnedMemory::blocks.count(data);
}

// Give a device's storage the memory of a host storage, in place of its own.
void rehome(Storage device, Storage host) {
  device.set_data_ptr_noswap(adopt(host, device.device().index()));
  device.set_nbytes(host.nbytes());
}

TORCH_LIBRARY_FRAGMENT(torchferry_simulator, m) { m.def("rehome", rehome); }
}  // namespace simulated
#pragma GCC visibility pop
