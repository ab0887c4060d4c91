// The device's generators. CPU kernels accept only a CPU generator, so each of these supplies one.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include "device.h"

#pragma GCC visibility push(hidden)
namespace simulated {

struct DeviceGenerator : c10::GeneratorImpl {
  explicit DeviceGenerator(DeviceIndex index) : GeneratorImpl(Device(device_type, index), DispatchKeySet(device_key)) {}
  virtual Generator for_one_kernel() = 0;
};

struct MacGenerator final : DeviceGenerator {
  explicit MacGenerator(Generator inner = at::detail::createCPUGenerator()) : DeviceGenerator(0), host(std::move(inner)) {}
  Generator for_one_kernel() override { return host; }
  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed); }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  void set_offset(uint64_t offset) override {
    if (offset) host.set_offset(offset);  // unpickling sets the 0 that it read
  }
  uint64_t get_offset() const override { return 0; }
  void set_state(const TensorImpl& from) override { host.unsafeGetGeneratorImpl()->set_state(from); }
  c10::intrusive_ptr<TensorImpl> get_state() const override { return host.unsafeGetGeneratorImpl()->get_state(); }
  GeneratorImpl* clone_impl() const override { return new MacGenerator(host.clone()); }
  Generator host;
};

// As in CUDA, the state is a seed and an offset, so a state that a real GPU saved loads here, and the reverse.
struct GpuGenerator final : DeviceGenerator {
  using DeviceGenerator::DeviceGenerator;

  Generator for_one_kernel() override {
    std::lock_guard<std::mutex> lock(mutex_);
    // The CPU's engine takes 32 bits. Adding the count last keeps one seed's kernels from ever sharing a stream.
    const uint32_t mixed = (words->seed + 1) * 0x9E3779B97F4A7C15ull >> 32;
    return at::detail::createCPUGenerator(mixed + static_cast<uint32_t>((words->offset += 4) / 4) * 0x85EBCA6Bu);
  }
  void set_current_seed(uint64_t seed) override { *words = {seed, 0}; }
  uint64_t current_seed() const override { return words->seed; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return words->seed;
  }
  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % 4 == 0, "offset must be a multiple of 4");
    words->offset = offset;
  }
  uint64_t get_offset() const override { return words->offset; }
  void set_state(const TensorImpl& from) override {
    at::detail::check_rng_state(from);
    TORCH_CHECK(from.numel() == sizeof(Words) || from.numel() == sizeof(words->seed), "RNG state is wrong size");
    words->offset = 0;
    memcpy(words.get(), from.data(), from.numel());
  }
  c10::intrusive_ptr<TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof(Words)}, kByte);
    memcpy(bytes.data_ptr(), words.get(), sizeof(Words));
    return bytes.getIntrusivePtr();
  }
  GeneratorImpl* clone_impl() const override {
    auto* copy = new GpuGenerator(device().index());
    *copy->words = *words;
    return copy;
  }
  // The generators that these two exchange share one state.
  c10::intrusive_ptr<GeneratorImpl> graphsafe_get_state() const override {
    auto twin = c10::make_intrusive<GpuGenerator>(device().index());
    twin->words = words;
    return twin;
  }
  void graphsafe_set_state(const c10::intrusive_ptr<GeneratorImpl>& from) override {
    TORCH_CHECK(from->device().is_cuda(), "Expected a CUDA Generator");
    words = static_cast<GpuGenerator*>(from.get())->words;
  }

  struct Words {
    uint64_t seed, offset;
  };
  std::shared_ptr<Words> words = std::make_shared<Words>(Words{c10::default_rng_seed_val, 0});
};

Generator new_generator(DeviceIndex index) {
  return device_type == kMPS ? make_generator<MacGenerator>() : make_generator<GpuGenerator>(index);
}

const Generator& default_generator(DeviceIndex index) {
  static const auto& generators = *[] {
    auto* all = new std::vector<Generator>;
    for (DeviceIndex each = 0; each < kMostDevices; ++each) all->emplace_back(new_generator(each)).seed();
    return all;
  }();
  return generators[index < 0 ? current_index : index];
}

Generator host_generator(const std::optional<Generator>& given, DeviceIndex index) {
  const Generator& generator = given && given->defined() ? *given : default_generator(index);
  return generator.device().type() == device_type ? generator.get<DeviceGenerator>()->for_one_kernel() : generator;
}

TORCH_LIBRARY_FRAGMENT(torchferry_simulator, m) {
  m.def("default_generator", [](int64_t index) { return default_generator(index); });
}
}  // namespace simulated
#pragma GCC visibility pop
