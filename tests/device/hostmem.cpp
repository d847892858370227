// An accelerator whose memory is the host's. Torch treats it as it does a GPU: tensors do not mix
// with the CPU's, and each of its two indices gets a backward thread of its own. hostmem.py loads it.
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <unordered_map>
#include <vector>

// Python reads and sets this; `Meters` in hostmem.py has the same fields.
struct Meters {
  int64_t host_reads, kernels, races, live_bytes, peak_bytes, is_capturing, fills_with_nan;
};
extern "C" {
Meters hostmem_meters{};
}

namespace {

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr auto kKey = c10::DispatchKey::PrivateUse1;
thread_local c10::DeviceIndex current_index = 0;
thread_local c10::StreamId current_stream[2] = {0, 0};
thread_local bool in_kernel = false;

void land_downloads();

void count_host_read() {
  if (in_kernel) return;  // a kernel's own copies stand for work on the device
  TORCH_CHECK(!hostmem_meters.is_capturing, "hostmem: the host cannot read during a capture");
  ++hostmem_meters.host_reads;
  land_downloads();
}

// ---- Memory

struct Block {
  size_t size;
  c10::StreamId stream;  // the one that made it
  int64_t waits;         // how often that stream had been waited for by then
};

struct Blocks {
  std::mutex lock;
  std::unordered_map<const void*, Block> all;
  std::unordered_map<c10::StreamId, int64_t> waits;
  // Non-blocking copies to the CPU, from source to target, which land when the host next waits.
  std::vector<std::pair<at::Tensor, at::Tensor>> downloads;
};
Blocks& blocks = *new Blocks;  // never destroyed: tensors may be freed as the process exits

void release(void* block) {
  if (block == nullptr) return;
  std::lock_guard<std::mutex> held(blocks.lock);
  hostmem_meters.live_bytes -= blocks.all.extract(block).mapped().size;
  ::operator delete(block, std::align_val_t(64));
}

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* block = size ? ::operator new(size, std::align_val_t(64)) : nullptr;
    if (block != nullptr) {
      bool is_nan = hostmem_meters.fills_with_nan || at::globalContext().deterministicAlgorithms();
      std::memset(block, is_nan ? 0xff : 0, size);
      std::lock_guard<std::mutex> held(blocks.lock);
      c10::StreamId stream = current_stream[current_index];
      blocks.all[block] = {size, stream, blocks.waits[stream]};
      hostmem_meters.live_bytes += size;
      hostmem_meters.peak_bytes = std::max(hostmem_meters.peak_bytes, hostmem_meters.live_bytes);
    }
    return {block, block, &release, c10::Device(kType, current_index)};
  }
  void copy_data(void* target, const void* source, size_t size) const override {
    default_copy_data(target, source, size);
  }
} allocator;

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    c10::DeviceGuard on(storage.device());
    c10::DataPtr larger = allocator.allocate(size);
    if (size_t kept = std::min(size, storage.nbytes())) std::memcpy(larger.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(larger));
    storage.set_nbytes(size);
  }
};

// ---- Devices and streams. Work is done at once, but a read that came too early is counted.

void count_race(const at::Tensor& tensor) {
  if (in_kernel || tensor.is_cpu()) return;
  std::lock_guard<std::mutex> held(blocks.lock);
  auto found = blocks.all.find(tensor.storage().data());
  if (found == blocks.all.end()) return;
  auto [size, stream, waits] = found->second;
  bool is_elsewhere = stream != 0 && stream != current_stream[tensor.device().index()];
  hostmem_meters.races += is_elsewhere && waits == blocks.waits[stream];
}

void wait_for(const c10::Stream& stream) {
  std::lock_guard<std::mutex> held(blocks.lock);
  ++blocks.waits[stream.id()];
}

void land_downloads() {
  for (auto& [source, target] : std::exchange(blocks.downloads, {})) {
    std::memcpy(target.data_ptr(), source.data_ptr(), source.nbytes());
  }
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return 2; }
  c10::Device getDevice() const override { return {kType, current_index}; }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    current_index = device.has_index() ? device.index() : current_index;
  }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  c10::Device exchangeDevice(c10::Device device) const override {
    c10::Device before = getDevice();
    setDevice(device);
    return before;
  }
  c10::Stream stream(c10::Device device, c10::StreamId id) const {
    return c10::Stream(c10::Stream::UNSAFE, device.has_index() ? device : getDevice(), id);
  }
  c10::Stream getStream(c10::Device device) const override {
    return stream(device, current_stream[device.has_index() ? device.index() : current_index]);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream(device, 0); }
  c10::Stream getNewStream(c10::Device device, int) const override {
    static c10::StreamId last = 0;
    return stream(device, ++last);
  }
  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(next.device(), std::exchange(current_stream[next.device_index()], next.id()));
  }
  void record(void**, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    wait_for(stream);
  }
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeStream(const c10::Stream& stream) const override {
    wait_for(stream);
    land_downloads();
  }
  bool isStreamCapturing(const c10::Stream&) const override { return hostmem_meters.is_capturing; }
};

// ---- Kernels

// Inside, ops are seen by no mode and make no nodes.
struct Below {
  c10::impl::ExcludeDispatchKeyGuard keys{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                          c10::python_ks | c10::autocast_dispatch_keyset};
};

at::Tensor on_host(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  auto options = tensor.options().device(at::kCPU);
  at::Tensor alias = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), options);
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

at::Tensor empty(at::IntArrayRef shape, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>,
                 std::optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard on(device);
  return at::detail::empty_generic(shape, &allocator, c10::DispatchKeySet(kKey),
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(at::IntArrayRef shape, at::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                         std::optional<at::Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard on(device);
  return at::detail::empty_strided_generic(shape, strides, &allocator, c10::DispatchKeySet(kKey),
                                           c10::dtype_or_default(dtype));
}

at::Tensor copy_from(const at::Tensor& source, const at::Tensor& target, bool non_blocking) {
  count_race(source);
  Below below;
  if (target.is_cpu() && non_blocking && target.is_contiguous() && !in_kernel) {
    blocks.downloads.emplace_back(on_host(source).to(target.dtype(), false, true).contiguous(), target);
    std::memset(target.data_ptr(), 0xff, target.nbytes());
    return target;
  }
  if (target.is_cpu()) count_host_read();
  hostmem_meters.kernels += !target.is_cpu() && !in_kernel;
  if (target.numel() > 0) on_host(target).copy_(on_host(source));
  return target;
}

at::Tensor copy_from_and_resize(const at::Tensor& source, const at::Tensor& target) {
  Below below;
  return copy_from(source, target.resize_(source.sizes()), false);
}

at::Scalar item(const at::Tensor& tensor) {
  count_race(tensor);
  count_host_read();
  Below below;
  return on_host(tensor).item();
}

// For ops that only change a tensor's layout: the CPU's kernel never looks at the device.
void layout_only(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  c10::DeviceGuard on(arguments[0].toTensor().device());
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

// As a GPU does, refuse operands of two devices, except for the CPU's scalars and indices.
void require_one_device(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (op.schema().name().find("_foreach") != std::string::npos) return;
  std::optional<c10::Device> first;
  auto check = [&](const c10::IValue& value) {
    if (!value.isTensor() || !value.toTensor().defined()) return;
    const at::Tensor& tensor = value.toTensor();
    bool indexes = op.schema().name().find("index") != std::string::npos && !tensor.is_floating_point();
    if (tensor.is_cpu() && (tensor.dim() == 0 || indexes)) return;
    first = first.value_or(tensor.device());
    TORCH_CHECK(*first == tensor.device(), "Expected all tensors to be on the same device, but ",
                op.schema().name(), " got ", *first, " and ", tensor.device());
  };
  for (const auto& value : torch::jit::last(*stack, op.schema().arguments().size())) {
    check(value);
    if (value.isList()) std::ranges::for_each(value.toListRef(), check);
  }
}

void computed_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  require_one_device(op, stack);
  for (const auto& value : torch::jit::last(*stack, op.schema().arguments().size())) {
    if (value.isTensor() && value.toTensor().defined()) count_race(value.toTensor());
    if (value.isTensorList()) std::ranges::for_each(value.toTensorVector(), count_race);
  }
  // The shape of their result depends on the values, so a GPU's host must wait for it.
  const std::string& name = op.schema().name();
  if (name == "aten::nonzero" || name == "aten::equal" || name.find("unique") != name.npos) {
    count_host_read();
  }
  hostmem_meters.kernels += !in_kernel;
  struct Restore {
    bool before = std::exchange(in_kernel, true);
    ~Restore() { in_kernel = before; }
  } restore;
  Below below;
  if (name == "aten::native_batch_norm") {  // it writes its running statistics without saying so
    for (auto statistic = stack->end() - 5; statistic != stack->end() - 3; ++statistic) {
      if (statistic->isTensor() && statistic->toTensor().defined()) *statistic = on_host(statistic->toTensor());
    }
  }
  at::native::cpu_fallback(op, stack);
}

const bool registered = [] {
  c10::SetAllocator(kType, &allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();

}  // namespace

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&computed_on_cpu>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_from_and_resize);
  library.impl("_local_scalar_dense", item);
  for (const char* name :
       {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "resize_",
        "is_set_to", "set_.source_Tensor", "set_.source_Storage", "set_.source_Storage_storage_offset"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&layout_only>());
  }
  // These have a kernel for every device, which the fallback would never be asked for.
  for (const char* name : {"convolution", "convolution_backward", "native_layer_norm",
                           "native_group_norm", "_foreach_norm.Scalar"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&computed_on_cpu>());
  }
}
