// Gives a CPU build of torch the parts of a CUDA device that Python cannot register: the device
// itself, its memory, pinned memory and generators. A device's memory is the host's.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/FakeGuardImpl.h>
#include <torch/library.h>

#include <cstring>
#include <map>
#include <mutex>

namespace {

using at::Tensor;
using c10::DataPtr;
using c10::Device;
using c10::DeviceIndex;
using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::Storage;
using Guard = c10::impl::FakeGuardImpl<c10::kCUDA>;

int device_count = 0;
int64_t device_capacity = 0;

Device resolve(std::optional<Device> device) {
  DeviceIndex index = device && device->has_index() ? device->index() : Guard::getDeviceIndex();
  TORCH_CHECK(index < device_count, "CUDA error: invalid device ordinal");
  return Device(c10::kCUDA, index);
}

// Device memory

// Mirrored by `Usage` in shim.py.
struct Usage {
  int64_t current, peak, counted_peak;
};
Usage usages[c10::impl::kFakeGuardImplMaxDevices];
std::mutex memory_mutex;

// Host memory that counts as a device's for as long as it lives.
struct Block {
  Storage host;
  Usage& usage;
  int64_t size;

  Block(Storage storage, Device device)
      : host(std::move(storage)),
        usage(usages[device.index()]),
        size((host.nbytes() + 511) / 512 * 512) {  // As CUDA's caching allocator rounds.
    std::lock_guard lock(memory_mutex);
    TORCH_CHECK_WITH(OutOfMemoryError, usage.current + size <= device_capacity,
                     "CUDA out of memory. Tried to allocate ", size, " bytes on ", device, ".");
    usage.current += size;
    usage.peak = std::max(usage.peak, usage.current);
    usage.counted_peak = std::max(usage.counted_peak, usage.current);
  }

  ~Block() {
    std::lock_guard lock(memory_mutex);
    usage.current -= size;
  }
};

DataPtr claim(const Storage& host, Device device) {
  auto release = [](void* block) { delete static_cast<Block*>(block); };
  return DataPtr(host.mutable_data(), new Block(host, device), release, device);
}

struct DeviceAllocator : c10::Allocator {
  DataPtr allocate(size_t size) override {
    DataPtr data = claim(Storage({}, size, c10::GetCPUAllocator()), resolve({}));
    if (size > 0) {
      std::memset(data.get(), 0xff, size);  // NaN in every floating type.
    }
    return data;
  }

  void copy_data(void* target, const void* source, size_t size) const override {
    default_copy_data(target, source, size);
  }
} device_allocator;

Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<Device> device, std::optional<bool> pinned,
             std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard guard(resolve(device));
  return at::detail::empty_generic(size, &device_allocator, DispatchKeySet(DispatchKey::CUDA),
                                   c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride,
                     std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                     std::optional<Device> device, std::optional<bool>) {
  c10::DeviceGuard guard(resolve(device));
  return at::detail::empty_strided_generic(size, stride, &device_allocator,
                                           DispatchKeySet(DispatchKey::CUDA),
                                           c10::dtype_or_default(dtype));
}

// The same memory as a device's tensor and as the host's

void release_lender(void* lender) { delete static_cast<Storage*>(lender); }

// Returns the device's storage whose memory `host` shows, or null if the memory is its own.
const Storage* lender_of(const Tensor& host) {
  return host.storage().data_ptr().cast_context<Storage>(release_lender);
}

void copy_layout(const Tensor& target, const Tensor& source) {
  target.unsafeGetTensorImpl()->set_sizes_and_strides(source.sizes(), source.strides(),
                                                      source.storage_offset());
}

Tensor tensor_like(const Tensor& model, Storage storage, DispatchKey key) {
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), DispatchKeySet(key),
                                                           model.dtype());
  copy_layout(tensor, model);
  tensor._set_conj(model.is_conj());
  tensor._set_neg(model.is_neg());
  return tensor;
}

Tensor on_host(const Tensor& tensor) {
  const Storage& lender = tensor.storage();
  DataPtr data(lender.mutable_data(), new Storage(lender), release_lender, c10::kCPU);
  Storage storage({}, lender.nbytes(), std::move(data), c10::GetCPUAllocator(), true);
  return tensor_like(tensor, storage, DispatchKey::CPU);
}

Tensor on_device(const Tensor& host, int64_t index) {
  if (const Storage* lender = lender_of(host)) {
    return tensor_like(host, *lender, DispatchKey::CUDA);
  }
  DataPtr data = claim(host.storage(), resolve(Device(c10::kCUDA, index)));
  Storage storage({}, host.storage().nbytes(), std::move(data), &device_allocator, true);
  return tensor_like(host, storage, DispatchKey::CUDA);
}

// Repeats on `tensor` any resizing that an operator did to `host`, which came from `on_host`.
void follow_resize(const Tensor& tensor, const Tensor& host) {
  if (!lender_of(host)) {
    tensor.storage().set_data_ptr_noswap(claim(host.storage(), tensor.device()));
    tensor.storage().set_nbytes(host.storage().nbytes());
  }
  if (tensor.sizes() != host.sizes() || tensor.strides() != host.strides()) {
    copy_layout(tensor, host);
  }
}

// Pinned memory

struct PinnedAllocator : c10::Allocator {
  // By address. Never destroyed, since tensors may outlive this library's globals.
  static inline auto& blocks = *new std::map<const char*, Storage>;
  static inline std::mutex mutex;

  DataPtr allocate(size_t size) override {
    Storage block({}, std::max<size_t>(size, 1), c10::GetCPUAllocator());
    std::lock_guard lock(mutex);
    blocks[static_cast<const char*>(block.data())] = block;
    return DataPtr(block.mutable_data(), block.mutable_data(), release, c10::kCPU);
  }

  static void release(void* address) {
    std::lock_guard lock(mutex);
    blocks.erase(static_cast<const char*>(address));
  }

  static bool holds(const char* address) {
    std::lock_guard lock(mutex);
    auto block = blocks.upper_bound(address);
    if (block == blocks.begin()) {
      return false;
    }
    --block;
    return address < block->first + block->second.nbytes();
  }

  void copy_data(void* target, const void* source, size_t size) const override {
    default_copy_data(target, source, size);
  }
} pinned_allocator;

// Generators

// Like CUDA's, its whole state is a seed and an offset. randomness.py draws the numbers.
struct DeviceGenerator : c10::GeneratorImpl {
  struct {
    uint64_t seed = c10::default_rng_seed_val, offset = 0;
  } state;

  explicit DeviceGenerator(Device device)
      : GeneratorImpl(device, DispatchKeySet(DispatchKey::CUDA)) {}

  void set_current_seed(uint64_t seed) override { state = {seed, 0}; }
  uint64_t current_seed() const override { return state.seed; }
  uint64_t get_offset() const override { return state.offset; }

  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % 4 == 0, "offset must be a multiple of 4");
    state.offset = offset;
  }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state.seed;
  }

  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(state), "RNG state is wrong size");
    std::memcpy(&state, bytes.data(), sizeof(state));
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    at::TensorBase bytes = at::detail::empty_cpu({sizeof(state)}, at::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &state, sizeof(state));
    return bytes.getIntrusivePtr();
  }

  GeneratorImpl* clone_impl() const override {
    auto* copy = new DeviceGenerator(device());
    copy->state = state;
    return copy;
  }
};

// `scaled_dot_product_attention` asks a stub, which this hands on to attention_choice.py.
int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                         const std::optional<Tensor>& mask, double dropout, bool causal,
                         std::optional<double> scale, bool grouped) {
  return at::_fused_sdp_choice(query, key, value, mask, dropout, causal, scale, grouped);
}

}  // namespace

C10_REGISTER_GUARD_IMPL(CUDA, Guard)

namespace at {

struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count > 0; }
  bool hasCUDA() const override { return device_count > 0; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return device_count; }
  DeviceIndex deviceCount() const override { return device_count; }
  DeviceIndex getCurrentDevice() const override { return Guard::getDeviceIndex(); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }

  bool isPinnedPtr(const void* address) const override {
    return PinnedAllocator::holds(static_cast<const char*>(address));
  }

  Generator getNewGenerator(DeviceIndex index) const override {
    return make_generator<DeviceGenerator>(resolve(Device(kCUDA, index)));
  }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

extern "C" {

void configure(int count, int64_t capacity) {
  device_count = count;
  device_capacity = capacity;
}

int current_device() { return Guard::getDeviceIndex(); }
void set_device(int index) { Guard::setDeviceIndex(index); }
Usage* usage(int index) { return &usages[index]; }

}

TORCH_LIBRARY(simulator, library) {
  library.def("on_host(Tensor tensor) -> Tensor", on_host);
  library.def("on_device(Tensor host, int index) -> Tensor", on_device);
  library.def("follow_resize(Tensor tensor, Tensor host) -> ()", follow_resize);
  c10::SetAllocator(c10::kCUDA, &device_allocator);
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_attention);
}

// These launch nothing. The CPU's code for views does not depend on the device.
TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", static_cast<Tensor (*)(const Tensor&, at::IntArrayRef)>(at::native::view));
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, Storage)>(at::native::set_));
  library.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
}
