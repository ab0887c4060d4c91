// A real `mps` device whose memory is host memory: its allocators, guard, generator and hooks.
#include "device.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <chrono>
#include <thread>

State torchferry_state;

#pragma GCC visibility push(hidden)
namespace simulated {

void consult(const char* question, const std::string& subject, ArrayRef<IValue> arguments) {
  static auto refusals = Dispatcher::singleton().findSchemaOrThrow("torchferry_simulator::consult", "");
  c10::impl::GenericList list(AnyType::get());
  for (const auto& argument : arguments) list.push_back(argument);
  Stack stack{question, subject, std::move(list)};
  refusals.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack);
}

void require_type(ScalarType type) {
  if (state.missing_types & bit(type)) consult("dtype", toString(type), {});
}

void require_dimensions(int64_t count) {
  if (count > state.most_dimensions) consult("dimensions", "", {count});
}

// ---- Memory

void require_room(size_t bytes) {
  if (!state.started) consult("start", "", {});
  if (bytes >= static_cast<size_t>(state.largest_buffer)) consult("buffer", "", {static_cast<int64_t>(bytes)});
  if (state.limit && bytes && state.allocated + static_cast<double>(bytes) > state.limit)
    consult("memory", "", {static_cast<int64_t>(bytes)});
}

struct Block {
  Storage host;
  int64_t bytes;
};

DataPtr adopt(Storage host) {
  const int64_t bytes = host.nbytes();
  require_room(bytes);
  const int64_t now = state.allocated += bytes;
  if (now > state.peak) state.peak = now;
  if (now > state.high_water) state.high_water = now;
  void* data = host.mutable_data();
  auto release = [](void* block) {
    state.allocated -= static_cast<Block*>(block)->bytes;
    delete static_cast<Block*>(block);
  };
  return {data, new Block{std::move(host), bytes}, release, kDevice};
}

struct DeviceMemory final : Allocator {
  DataPtr allocate(size_t bytes) override {
    if (!state.available) consult("unavailable", "", {});
    require_room(bytes);
    return adopt(Storage(Storage::use_byte_size_t(), bytes, c10::GetDefaultCPUAllocator()));
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} device_memory;

// Refuses a result that is too big for the Mac before the CPU kernel fills this machine with it.
struct HostMemory final : Allocator {
  DataPtr allocate(size_t bytes) override {
    if (in_device_kernel) require_room(bytes);
    return c10::GetDefaultCPUAllocator()->allocate(bytes);
  }
  DeleterFnPtr raw_deleter() const override { return c10::GetDefaultCPUAllocator()->raw_deleter(); }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} host_memory;

Allocator* device_allocator() { return &device_memory; }
Allocator* host_allocator() { return &host_memory; }

struct PinnedMemory final : Allocator {
  DataPtr allocate(size_t bytes) override {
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

// ---- Device, generator and hooks

struct Guard final : c10::impl::NoOpDeviceGuardImpl<kMPS> {
  Device exchangeDevice(Device) const override { return kDevice; }
  Device getDevice() const override { return kDevice; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, kDevice); }
  Stream getDefaultStream(Device) const override { return getStream(kDevice); }
  Stream getNewStream(Device, int) const override { return getStream(kDevice); }
  Stream exchangeStream(Stream) const noexcept override { return getStream(kDevice); }
  void synchronizeDevice(const DeviceIndex) const override {}
  // An event is the time at which it was recorded.
  void record(void** event, const Stream&, const DeviceIndex, const c10::EventFlag) const override {
    *event = reinterpret_cast<void*>(std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1));
  }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  double elapsedTime(void* start, void* end, const DeviceIndex) const override {
    return (reinterpret_cast<int64_t>(end) - reinterpret_cast<int64_t>(start)) / 1e6;
  }
};
C10_REGISTER_GUARD_IMPL(MPS, Guard);

// CPU kernels accept only a CPU generator, so the device's wraps one.
struct DeviceGenerator final : c10::GeneratorImpl {
  explicit DeviceGenerator(Generator inner = at::detail::createCPUGenerator())
      : GeneratorImpl(kDevice, DispatchKeySet(DispatchKey::MPS)), host(std::move(inner)) {}
  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed); }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  void set_offset(uint64_t offset) override {
    if (offset) host.set_offset(offset);  // unpickling sets the 0 that it read
  }
  uint64_t get_offset() const override { return 0; }
  void set_state(const TensorImpl& from) override { host.unsafeGetGeneratorImpl()->set_state(from); }
  c10::intrusive_ptr<TensorImpl> get_state() const override { return host.unsafeGetGeneratorImpl()->get_state(); }
  GeneratorImpl* clone_impl() const override { return new DeviceGenerator(host.clone()); }
  Generator host;
};

const Generator& default_generator() {
  static auto& generator = *new Generator(make_generator<DeviceGenerator>(
      at::detail::createCPUGenerator(c10::detail::getNonDeterministicRandom())));
  return generator;
}

Generator host_generator(const std::optional<Generator>& given) {
  const Generator& generator = given ? *given : default_generator();
  return generator.device().is_mps() ? generator.get<DeviceGenerator>()->host : generator;
}

struct Hooks final : MPSHooksInterface {
  void init() const override {}
  bool hasMPS() const override { return state.available; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return state.available; }
  bool isOnMacOSorNewer(unsigned major, unsigned minor) const override { return state.macos >= major * 100 + minor; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return state.available; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  void deviceSynchronize() const override {}
  const Generator& getDefaultGenerator(DeviceIndex) const override { return default_generator(); }
  Generator getNewGenerator(DeviceIndex) const override { return make_generator<DeviceGenerator>(); }
  Allocator* getMPSDeviceAllocator() const override { return &device_memory; }
  Allocator* getPinnedMemoryAllocator() const override {
    return state.pinned_is_device_memory ? static_cast<Allocator*>(&device_memory) : &pinned_memory;
  }
  bool isPinnedPtr(const void* data) const override {
    std::lock_guard<std::mutex> lock(PinnedMemory::mutex);
    return PinnedMemory::blocks.count(data);
  }
};

// ---- Registration

Tensor empty(IntArrayRef size, std::optional<ScalarType> type, std::optional<Layout>, std::optional<Device>,
             std::optional<bool>, std::optional<MemoryFormat> format) {
  require_dimensions(size.size());
  require_type(c10::dtype_or_default(type));
  return at::detail::empty_generic(size, &device_memory, DispatchKeySet(DispatchKey::MPS), c10::dtype_or_default(type), format);
}

Tensor empty_strided(IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> type, std::optional<Layout>,
                     std::optional<Device>, std::optional<bool>) {
  require_type(c10::dtype_or_default(type));
  return at::detail::empty_strided_generic(size, stride, &device_memory, DispatchKeySet(DispatchKey::MPS),
                                           c10::dtype_or_default(type));
}

TORCH_LIBRARY(torchferry_simulator, m) { m.def("consult(str question, str subject, Any[] arguments) -> ()"); }

TORCH_LIBRARY_IMPL(aten, MPS, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
}

const bool registered = [] {
  c10::SetAllocator(kMPS, &device_memory);
  c10::SetCPUAllocator(&host_memory);
  MPSHooksRegistry()->Register("MPSHooks", [](auto...) { return std::make_unique<Hooks>(); });
  // torch allows one accelerator, so a CUDA build must forget its own.
  CUDAHooksRegistry()->Register(
      "CUDAHooks", [](auto...) { return std::make_unique<CUDAHooksInterface>(); }, c10::REGISTRY_PREFERRED);
  return true;
}();
}  // namespace simulated
#pragma GCC visibility pop

extern "C" const char* torchferry_type_name(int type) { return c10::toString(static_cast<c10::ScalarType>(type)); }

// The device's autograd thread takes its tasks in turn, so once it has run this one it has let go of all earlier ones.
// This one holds nothing of Python's: a new thread has none of its modes.
extern "C" void torchferry_wait_for_autograd() {
  std::thread([] {
    try {
      auto leaf = simulated::empty({0}, at::kFloat, {}, {}, {}, {}).set_requires_grad(true);
      leaf.backward(leaf.detach());
    } catch (const std::exception&) {  // as in a forked child, which has no such thread
    }
  }).join();
}
