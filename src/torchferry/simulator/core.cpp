// The mechanism of the simulated Mac: a real `mps` device whose memory is host memory and whose kernels are the CPU's.
// It holds no rule about what a Mac can do. Python registers the operators and is consulted on every refusal.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <atomic>
#include <chrono>

// Python reads and writes this through ctypes, as `State` in core.py.
extern "C" {
struct State {
  std::atomic<int64_t> allocated, peak, high_water;
  int64_t limit;          // bytes; 0 for none
  int64_t missing_types;  // a bit for each ScalarType that cannot be allocated
  int64_t macos;          // major * 100 + minor
  int64_t available;
  int64_t pinned_is_device_memory;
} torchferry_state;
}

namespace {
using namespace at;
using torch::jit::Stack;

State& state = torchferry_state;
const Device kDevice(kMPS, 0);

int64_t bit(ScalarType type) { return int64_t{1} << static_cast<int>(type); }

// Ask rules.py, which raises the Mac's error or returns to let the call go on.
void consult(const char* question, const std::string& subject, ArrayRef<IValue> arguments) {
  static auto rules = Dispatcher::singleton().findSchemaOrThrow("torchferry_simulator::consult", "");
  c10::impl::GenericList list(AnyType::get());
  for (const auto& argument : arguments) list.push_back(argument);
  Stack stack{question, subject, std::move(list)};
  rules.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack);
}

void require_type(ScalarType type) {
  if (state.missing_types & bit(type)) consult("dtype", toString(type), {});
}

// ---- Memory

void require_room(size_t bytes) {
  if (state.limit && bytes && state.allocated + static_cast<double>(bytes) > state.limit)
    consult("memory", "", {static_cast<int64_t>(bytes)});
}

struct Block {
  Storage host;
  int64_t bytes;
};

// Count a host storage as the device's, for as long as the returned pointer lives.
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

thread_local bool in_device_kernel = false;

// Refuses a result that is too big for the Mac before the CPU kernel fills this machine with it.
struct HostMemory final : Allocator {
  DataPtr allocate(size_t bytes) override {
    if (in_device_kernel) require_room(bytes);
    return c10::GetDefaultCPUAllocator()->allocate(bytes);
  }
  DeleterFnPtr raw_deleter() const override { return c10::GetDefaultCPUAllocator()->raw_deleter(); }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} host_memory;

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

// ---- Running an operator on the host

struct Operator {
  Operator(const FunctionSchema& schema, int64_t watched) : name(toString(schema.operator_name())), watched_types(watched) {
    for (const auto& argument : schema.arguments()) {
      is_written.push_back(argument.alias_info() && argument.alias_info()->isWrite());
      is_generator.push_back(argument.type()->str() == "Generator?");
    }
  }
  std::string name;
  int64_t watched_types;  // a call with a tensor of one of these types is put to the operator's limits
  std::vector<bool> is_written, is_generator;
};

template <class Visit>
void each_tensor(const IValue& value, Visit visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const auto& item : value.toListRef()) each_tensor(item, visit);
  }
}

template <class Replace>
void replace_tensors(IValue& value, Replace replace) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = replace(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) {
      IValue item = list.get(i);
      replace_tensors(item, replace);
      list.set(i, std::move(item));
    }
    value = std::move(list);
  }
}

void check_arguments(const Operator& op, ArrayRef<IValue> arguments) {
  int64_t types = 0;
  bool is_mixed = false;
  for (size_t i = 0; i < arguments.size(); ++i) {
    each_tensor(arguments[i], [&](const Tensor& tensor) {
      if (tensor.is_mps()) types |= bit(tensor.scalar_type());
      is_mixed |= !tensor.is_mps() && (tensor.dim() > 0 || op.is_written[i]);
    });
    is_mixed |= arguments[i].isGenerator() && !arguments[i].toGenerator().device().is_mps();
  }
  if (is_mixed) consult("mixed", op.name, arguments);
  if (types & op.watched_types) consult("limits", op.name, arguments);
}

Tensor same_view_on(Storage storage, DispatchKey key, const Tensor& model) {
  const auto keys = DispatchKeySet(key) | (model.key_set() & DispatchKeySet(DispatchKey::ZeroTensor));
  auto view = at::detail::make_tensor<TensorImpl>(std::move(storage), keys, model.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  if (model.is_conj()) view._set_conj(true);
  if (model.is_neg()) view._set_neg(true);
  return view;
}

// Shows the device's tensors to a CPU kernel without copying them, and takes its results the same way.
class HostCall {
 public:
  Tensor to_host(const Tensor& tensor, bool is_written) {
    if (!tensor.is_mps()) return tensor;
    for (const auto& known : recent(tensors_))
      if (known.device.is_same(tensor) && known.is_written >= is_written) return known.host;
    Tensor host = tensor.layout() == kStrided ? same_view_on(host_storage(tensor.storage()), DispatchKey::CPU, tensor)
                                              : tensor.cpu();
    tensors_.push_back({tensor, host, is_written});
    return host;
  }

  // The kernel may have resized what it wrote to.
  void write_back() {
    for (auto& [device, host] : storages_) {
      if (host.data() == device.data()) continue;
      device.set_data_ptr_noswap(adopt(host));
      device.set_nbytes(host.nbytes());
    }
    for (const auto& [device, host, is_written] : tensors_) {
      if (!is_written) continue;
      if (host.layout() != kStrided) {
        device.zero_().resize_as_sparse_(host).copy_(host);
        continue;
      }
      auto* impl = device.unsafeGetTensorImpl();
      if (Storage storage = device_storage(host.storage()); !storage.is_alias_of(device.storage()))
        impl->set_storage_keep_dtype(std::move(storage));
      if (host.sizes() != device.sizes() || host.strides() != device.strides() ||
          host.storage_offset() != device.storage_offset())
        impl->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
      if (host.is_conj() != device.is_conj()) device._set_conj(host.is_conj());
    }
  }

  Tensor to_device(const Tensor& result, ArrayRef<Tensor> host_arguments) {
    for (const auto& known : tensors_)
      if (known.host.is_same(result)) return known.device;
    for (const auto& argument : host_arguments)
      if (argument.is_same(result)) return result;
    if (result.layout() != kStrided) return result.to(kDevice);
    require_type(result.scalar_type());
    return same_view_on(device_storage(result.storage()), DispatchKey::MPS, result);
  }

 private:
  struct TensorPair {
    Tensor device, host;
    bool is_written;
  };
  struct StoragePair {
    Storage device, host;
  };

  // Kernels look for overlap among their few plain arguments. Searching a fused optimizer's lists would be quadratic.
  template <class T, unsigned N>
  static ArrayRef<T> recent(const c10::SmallVector<T, N>& all) {
    return ArrayRef<T>(all).slice(all.size() > 16 ? all.size() - 16 : 0);
  }

  Storage host_storage(const Storage& device) {
    for (const auto& known : recent(storages_))
      if (known.device.is_alias_of(device)) return known.host;
    DataPtr borrowed(const_cast<void*>(device.data()), Device(kCPU));
    storages_.push_back({device, Storage(Storage::use_byte_size_t(), device.nbytes(), std::move(borrowed), &host_memory, true)});
    return storages_.back().host;
  }

  Storage device_storage(const Storage& host) {
    for (const auto& known : storages_)
      if (known.host.is_alias_of(host)) return known.device;
    storages_.push_back({Storage(Storage::use_byte_size_t(), host.nbytes(), adopt(host), &device_memory, true), host});
    return storages_.back().device;
  }

  c10::SmallVector<TensorPair, 4> tensors_;
  c10::SmallVector<StoragePair, 4> storages_;
};

// Most CPUs multiply 16-bit matrices tens of times more slowly than float32 ones. The sums are float32 either way,
// so only their order differs. Returns the type to round the results to, if the arguments were widened.
std::optional<ScalarType> widen(IValue* begin, IValue* end) {
  constexpr int64_t kWorthIt = 4096;  // elements
  int64_t types = 0, largest = 0;
  for (auto* argument = begin; argument != end; ++argument)
    each_tensor(*argument, [&](const Tensor& tensor) {
      types |= bit(tensor.scalar_type());
      largest = std::max(largest, tensor.numel());
    });
  if (largest < kWorthIt || (types != bit(kHalf) && types != bit(kBFloat16))) return std::nullopt;
  for (auto* argument = begin; argument != end; ++argument)
    replace_tensors(*argument, [](const Tensor& tensor) { return tensor.to(kFloat); });
  return types == bit(kHalf) ? kHalf : kBFloat16;
}

void run_on_host(const OperatorHandle& handle, const Operator& op, Stack* stack, bool may_widen = false) {
  c10::impl::ExcludeDispatchKeyGuard below(c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
  HostCall call;
  c10::SmallVector<Tensor, 1> written_host_tensors;
  DispatchKeySet keys(DispatchKey::CPU);
  const size_t first = stack->size() - op.is_written.size();
  for (size_t i = 0; i < op.is_written.size(); ++i) {
    IValue& argument = (*stack)[first + i];
    if (op.is_generator[i]) {
      Generator given = argument.isGenerator() ? argument.toGenerator() : default_generator();
      argument = given.device().is_mps() ? given.get<DeviceGenerator>()->host : given;
    } else if (argument.isDevice()) {
      argument = Device(kCPU);
    } else {
      replace_tensors(argument, [&](const Tensor& tensor) {
        if (op.is_written[i] && !tensor.is_mps()) written_host_tensors.push_back(tensor);
        Tensor host = call.to_host(tensor, op.is_written[i]);
        if (host.layout() != kStrided) keys = keys.add(host.is_sparse() ? DispatchKey::SparseCPU : DispatchKey::SparseCsrCPU);
        return host;
      });
    }
  }
  const auto narrow = may_widen ? widen(stack->data() + first, stack->data() + stack->size()) : std::nullopt;
  {
    struct Scope {
      bool outer = std::exchange(in_device_kernel, true);
      ~Scope() { in_device_kernel = outer; }
    } scope;
    handle.redispatchBoxed(keys, stack);
  }
  call.write_back();
  for (size_t i = first; i < stack->size(); ++i)
    replace_tensors((*stack)[i], [&](const Tensor& result) {
      return call.to_device(narrow ? result.to(*narrow) : result, written_host_tensors);
    });
}

// Keep in step with `Mode` in core.py.
enum Mode { kOnHost, kGeneric, kComposite, kWidened };

struct Kernel final : c10::OperatorKernel {
  Kernel(Operator op, Mode mode, DispatchKey host_key) : op(std::move(op)), mode(mode), host_key(host_key) {}

  void operator()(const OperatorHandle& handle, DispatchKeySet, Stack* stack) {
    if (mode == kGeneric) return handle.redispatchBoxed(DispatchKeySet(host_key), stack);
    check_arguments(op, torch::jit::last(*stack, op.is_written.size()));
    if (mode == kComposite) return handle.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, *stack);
    run_on_host(handle, op, stack, mode == kWidened);
  }

  Operator op;
  Mode mode;
  DispatchKey host_key;
};

// An operator that the Mac has no kernel for.
void no_kernel(const OperatorHandle& handle, Stack* stack) {
  Operator op(handle.schema(), 0);
  consult("missing", op.name, {});
  run_on_host(handle, op, stack);
}

Tensor empty(IntArrayRef size, std::optional<ScalarType> type, std::optional<Layout>, std::optional<Device>,
             std::optional<bool>, std::optional<MemoryFormat> format) {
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

TORCH_LIBRARY_IMPL(_, MPS, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&no_kernel>()); }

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
}  // namespace

// Returns an error message, or null.
extern "C" const char* torchferry_register(const char* name, const char* key, const char* host_key, int mode,
                                           int64_t watched_types) {
  static std::string error;
  static auto& libraries = *new std::unordered_map<std::string, torch::Library>;
  try {
    auto found = Dispatcher::singleton().findSchema(torch::jit::parseName(name));
    TORCH_CHECK(found, "there is no operator ", name);
    auto& library = libraries.try_emplace(key, torch::Library::IMPL, "aten", c10::parseDispatchKey(key), __FILE__, __LINE__).first->second;
    auto kernel = std::make_unique<Kernel>(Operator(found->schema(), watched_types), Mode(mode), c10::parseDispatchKey(host_key));
    library.impl(name, torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
    return nullptr;
  } catch (const std::exception& failure) {
    return (error = failure.what()).c_str();
  }
}

extern "C" const char* torchferry_type_name(int type) { return toString(static_cast<ScalarType>(type)); }
