// Registers a device under CUDA's own dispatch key in a CPU-only torch. Its memory is the host's and its kernels are the
// CPU's, but torch treats it as CUDA: devices must not be mixed, each has a generator, and autograd gives each a thread.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <chrono>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "memory.h"

namespace fake_cuda {

using at::Tensor;
using namespace c10;

constexpr DeviceIndex MOST_DEVICES = 8;
DeviceAllocator device_allocator;
PinnedAllocator pinned_allocator;

Device resolve(Device device) { return device.has_index() ? device : Device(kCUDA, current_device); }

// Generators

struct DeviceGenerator : GeneratorImpl {
  at::Generator host = at::detail::createCPUGenerator(default_rng_seed_val + 1);
  // So that a seed does not give the numbers that it gives on the host.
  static constexpr uint64_t SCRAMBLE = 0x5DEECE66D;

  explicit DeviceGenerator(DeviceIndex index) : GeneratorImpl(resolve({kCUDA, index}), DispatchKeySet(DispatchKey::CUDA)) {}
  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed ^ SCRAMBLE); }
  uint64_t current_seed() const override { return host.current_seed() ^ SCRAMBLE; }
  uint64_t seed() override { return host.seed() ^ SCRAMBLE; }
  void set_offset(uint64_t offset) override { host.set_offset(offset); }
  uint64_t get_offset() const override { return host.get_offset(); }
  void set_state(const TensorImpl& state) override { host.unsafeGetGeneratorImpl()->set_state(state); }
  intrusive_ptr<TensorImpl> get_state() const override { return host.unsafeGetGeneratorImpl()->get_state(); }
  GeneratorImpl* clone_impl() const override {
    auto* copy = new DeviceGenerator(device().index());
    copy->host = host.clone();
    return copy;
  }
};

at::Generator& default_generator(DeviceIndex index) {
  static auto& generators = *new std::map<DeviceIndex, at::Generator>;
  Lock lock(state_mutex);
  auto& generator = generators[resolve({kCUDA, index}).index()];
  if (!generator.defined()) generator = at::make_generator<DeviceGenerator>(index);
  return generator;
}

// Lends the host's default generator a device's state, for an operator that takes no generator.
struct BorrowedGenerator {
  at::Generator device, host = at::detail::getDefaultCPUGenerator();
  Tensor saved = host.get_state();

  explicit BorrowedGenerator(at::Generator generator) : device(generator) { host.set_state(device.get_state()); }
  ~BorrowedGenerator() {
    device.set_state(host.get_state());
    host.set_state(saved);
  }
};

// What torch asks of a device type. `torch.Stream`, `torch.Event` and autograd's own stream handling come through here.

struct Event {
  Clock clock;
  std::chrono::steady_clock::time_point time;
};

struct Guard : impl::DeviceGuardImplInterface {
  static Stream stream(Device device, size_t id) { return Stream(Stream::UNSAFE, resolve(device), id); }

  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return MOST_DEVICES; }
  Device getDevice() const override { return {kCUDA, current_device}; }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override { current_device = resolve(device).index(); }
  Device exchangeDevice(Device device) const override { return {kCUDA, std::exchange(current_device, resolve(device).index())}; }

  Stream getStream(Device device) const override { return stream(device, current_stream); }
  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream exchangeStream(Stream next) const override { return stream(next.device(), std::exchange(current_stream, next.id())); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream getNewStream(Device device, int) const override {
    Lock lock(state_mutex);
    streams.emplace_back();
    return stream(device, streams.size() - 1);
  }

  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  void record(void** event, const Stream& on, DeviceIndex, EventFlag) const override {
    Lock lock(state_mutex);
    if (!*event) *event = new Event;
    *static_cast<Event*>(*event) = {streams[on.id()], std::chrono::steady_clock::now()};
  }
  void block(void* event, const Stream& waiting) const override {
    Lock lock(state_mutex);
    if (event) streams[waiting.id()].merge(static_cast<Event*>(event)->clock);
  }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    return std::chrono::duration<double, std::milli>(static_cast<Event*>(end)->time - static_cast<Event*>(start)->time).count();
  }

  // Kernels have always finished, so a query tells the host as much as a wait.
  bool queryEvent(void* event) const override {
    Lock lock(state_mutex);
    if (event) host_waits_for(static_cast<Event*>(event)->clock);
    return true;
  }
  bool queryStream(const Stream& asked) const override {
    Lock lock(state_mutex);
    host_waits_for(streams[asked.id()]);
    return true;
  }
  void synchronizeEvent(void* event) const override {
    report_sync("Event.synchronize");
    queryEvent(event);
  }
  void synchronizeStream(const Stream& asked) const override {
    report_sync("Stream.synchronize");
    queryStream(asked);
  }
  void synchronizeDevice(DeviceIndex) const override {
    report_sync("synchronize");
    Lock lock(state_mutex);
    for (const Clock& clock : streams) host_waits_for(clock);
  }
  void recordDataPtrOnStream(const DataPtr& data, const Stream& on) const override {
    Lock lock(state_mutex);
    if (auto* block = data.cast_context<Block>(free_block)) block->recorded_streams.insert(on.id());
  }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

// Kernels

Tensor with_storage(const Tensor& like, Storage storage, DispatchKey key) {
  auto tensor = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// The bytes from a tensor's first element to its last.
Access extent(const Tensor& tensor, Launch launch, bool writes, const std::string& name) {
  int64_t elements = tensor.numel() ? 1 : 0;
  for (int64_t dim = 0; elements && dim < tensor.dim(); ++dim) elements += (tensor.size(dim) - 1) * tensor.stride(dim);
  auto* begin = static_cast<const char*>(tensor.storage().data()) + tensor.storage_offset() * tensor.itemsize();
  return {launch, begin, begin + elements * tensor.itemsize(), writes, name};
}

// The same memory as a host tensor.
Tensor on_host(const Tensor& tensor) {
  Block* block = block_of(tensor.storage());
  auto* limit = static_cast<const char*>(tensor.storage().data()) + (block ? block->bytes : 0);
  TORCH_CHECK(!tensor.numel() || extent(tensor, {}, false, "").end <= limit, "CUDA error: an illegal memory access was encountered");
  return with_storage(tensor, block ? block->host : poisoned_bytes(0), DispatchKey::CPU);
}

void note_access(const Tensor& tensor, Launch launch, bool writes, const std::string& name) {
  Lock lock(state_mutex);
  if (tensor.numel()) block_of(tensor.storage())->access(extent(tensor, launch, writes, name));
}

// Replaces each tensor in `value`, however deep in lists.
template <typename Function>
IValue map_tensors(const IValue& value, Function function) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(function(value.toTensor())) : value;
  if (!value.isList()) return value;
  impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(map_tensors(item, function));
  return list;
}

// One call of an operator: its arguments go down to the host, and its results come back up.
struct Call {
  const OperatorHandle& op;
  Stack& stack;
  const std::string& name = op.schema().name();
  Launch launch = (Lock(state_mutex), launch_on(current_stream));
  std::optional<Device> device;
  std::vector<std::pair<Tensor, Tensor>> pairs;  // Each device tensor, with its host twin.
  bool has_host_tensor = false, has_host_scalar = false, has_mask = false;
  IValue* generator = nullptr;

  void lower_arguments() {
    IValue* value = &*(stack.end() - op.schema().arguments().size());
    for (const Argument& argument : op.schema().arguments()) {
      bool writes = argument.alias_info() && argument.alias_info()->isWrite();
      bool indices = argument.name() == "indices";
      *value = map_tensors(*value, [&](const Tensor& tensor) {
        has_mask |= indices && tensor.scalar_type() == kBool;
        return lower(tensor, writes);
      });
      if (value->isDevice() && value->toDevice().is_cuda()) {
        device = resolve(value->toDevice());
        *value = Device(kCPU);
      }
      if (argument.name() == "generator") generator = value;
      ++value;
    }
  }

  Tensor lower(const Tensor& tensor, bool writes) {
    if (!tensor.is_cuda()) {
      (tensor.dim() || writes ? has_host_tensor : has_host_scalar) = true;
      return tensor;
    }
    TORCH_CHECK(!device || *device == tensor.device() || name == "aten::copy_", name,
                ": Expected all tensors to be on the same device, but found ", *device, " and ", tensor.device());
    device = tensor.device();
    auto known = std::find_if(pairs.begin(), pairs.end(), [&](auto& pair) { return pair.first.is_same(tensor); });
    Tensor twin = known != pairs.end() ? known->second : pairs.emplace_back(tensor, on_host(tensor)).second;
    if (name != "aten::resize_") note_access(tensor, launch, writes, name);
    return twin;
  }

  void run() {
    std::optional<BorrowedGenerator> borrowed;
    if (generator) {
      auto chosen = generator->isNone() ? default_generator(device.value_or(kCUDA).index()) : generator->toGenerator();
      TORCH_CHECK(chosen.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
      TORCH_CHECK(device, "Expected a 'cpu' device type for generator but found 'cuda'");
      *generator = chosen.get<DeviceGenerator>()->host;
    } else if (op.hasTag(at::Tag::nondeterministic_seeded)) {
      borrowed.emplace(default_generator(device->index()));
    }
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack);
  }

  void lift_results() {
    for (auto& [tensor, twin] : pairs) {  // The kernel may have resized an output.
      const Storage &storage = tensor.storage(), &host = twin.storage();
      if (host.nbytes() != storage.nbytes()) {
        storage.set_data_ptr_noswap(adopt(host, tensor.device()));
        storage.set_nbytes(host.nbytes());
        if (name != "aten::resize_") note_access(tensor, launch, true, name);
      }
      if (twin.sizes() != tensor.sizes() || twin.strides() != tensor.strides())
        tensor.unsafeGetTensorImpl()->set_sizes_and_strides(twin.sizes(), twin.strides(), twin.storage_offset());
    }
    for (auto value = stack.end() - op.schema().returns().size(); value != stack.end(); ++value)
      *value = map_tensors(*value, [&](const Tensor& tensor) { return lift(tensor); });
  }

  Tensor lift(const Tensor& result) {
    for (auto& [tensor, twin] : pairs)
      if (twin.is_same(result)) return tensor;
    if (name == "aten::copy_") return result;
    const Storage& host = result.storage();
    Storage storage(Storage::use_byte_size_t(), host.nbytes(), adopt(host, *device), &device_allocator, true);
    Tensor tensor = with_storage(result, std::move(storage), DispatchKey::CUDA);
    if (!name.starts_with("aten::empty"))
      note_access(tensor, launch, true, name);
    else if (host.nbytes())
      std::memset(host.mutable_data(), POISON, host.nbytes());
    return tensor;
  }

  void synchronize() const {
    report_sync(name);
    Lock lock(state_mutex);
    host_waits_for(streams[current_stream]);
  }
};

void run_kernel(const OperatorHandle& op, Stack* stack) {
  const auto& name = op.schema().name();
  const auto& returns = op.schema().returns();
  bool is_view = !returns.empty() && returns[0].alias_info() && !returns[0].alias_info()->isWrite();
  if (is_view || name == "aten::set_" || name == "aten::is_set_to")  // These touch no memory.
    return op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);

  Call call{op, *stack};
  call.lower_arguments();
  bool indexes = name == "aten::index" || name == "aten::_index_put_impl_";  // Their indices may be on the host.
  TORCH_CHECK(indexes || !(call.has_host_tensor || (call.has_host_scalar && name == "aten::cat")), name,
              ": Expected all tensors to be on the same device, but found cuda and cpu");
  bool host_needs_values = op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
  bool searches_mask = call.has_mask && name != "aten::index";  // That one has called `nonzero` already.
  if (indexes ? call.has_host_tensor || searches_mask : host_needs_values) call.synchronize();
  call.run();
  call.lift_results();
}

void run_copy(const OperatorHandle& op, Stack* stack) {
  Tensor target = stack->end()[-3].toTensor(), source = stack->end()[-2].toTensor();
  bool non_blocking = stack->back().toBool(), download = target.is_cpu(), crosses = download || source.is_cpu();
  const Tensor& host = download ? target : source;
  Call call{op, *stack};
  call.lower_arguments();
  std::optional<Access> pinned;
  if (crosses && host.numel()) {
    if (non_blocking && host.is_non_overlapping_and_dense() && is_pinned(host.storage().data()))
      pinned = extent(host, call.launch, download, call.name);
    else if (!non_blocking || download)  // An upload from pageable memory is staged, and does not wait for the stream.
      call.synchronize();
  }
  if (pinned) {
    Lock lock(state_mutex);
    finish_transfers([&](const Access& old) { return old.overlaps(*pinned) && precedes(old.launch, current_stream); });
  }
  call.run();
  if (pinned) {
    Lock lock(state_mutex);
    transfers.push_back({*pinned, std::string(pinned->begin, pinned->end)});
    if (download) std::memset(const_cast<char*>(pinned->begin), POISON, pinned->end - pinned->begin);
  }
  call.lift_results();
}

// gloo's collectives take CUDA tensors, and stage them through the host. Here they work on the memory itself.
void run_gloo_collective(const OperatorHandle& op, Stack* stack) {
  Call call{op, *stack};
  TORCH_CHECK(call.name != "c10d::send" && call.name != "c10d::recv_", "gloo cannot send or receive a CUDA tensor");
  call.lower_arguments();
  call.run();
  call.lift_results();
}

void record_stream(Tensor& tensor, Stream stream) { Guard().recordDataPtrOnStream(tensor.storage().data_ptr(), stream); }

// For the Python side

void resize_storage(const Tensor& tensor, int64_t bytes) {
  const Storage& storage = tensor.storage();
  Storage host = poisoned_bytes(bytes);
  if (size_t kept = std::min<size_t>(bytes, storage.nbytes())) std::memcpy(host.mutable_data(), storage.data(), kept);
  storage.set_data_ptr_noswap(adopt(host, tensor.device()));
  storage.set_nbytes(bytes);
}

// `tensor` as host memory, for a kernel called `name` that Python runs on the stream `stream`.
Tensor borrow(const Tensor& tensor, int64_t stream, bool writes, std::string name) {
  Tensor twin = on_host(tensor);
  note_access(tensor, (Lock(state_mutex), launch_on(stream)), writes, name);
  return twin;
}

std::string take_races() {
  Lock lock(state_mutex);
  return std::exchange(races, {});
}

TORCH_LIBRARY(fake_cuda, library) {
  library.def("borrow", borrow);
  library.def("resize_storage", resize_storage);
  library.def("take_races", take_races);
  library.def("default_generator", [](int64_t index) { return default_generator(index); });
}

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<run_kernel>()); }

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  SetAllocator(kCUDA, &device_allocator);
  library.impl("copy_", torch::CppFunction::makeFromBoxedFunction<run_copy>());
  library.impl("record_stream", record_stream);
}

extern "C" {
int64_t fake_cuda_allocated_bytes() { return allocated_bytes; }
int64_t fake_cuda_peak_bytes() { return peak_bytes; }
void fake_cuda_reset_peak() { peak_bytes = allocated_bytes; }
void fake_cuda_observe_syncs(bool (*observer)(const char*)) { sync_observer = observer; }

// Called once torch is loaded: its own kernels for these are replaced.
void fake_cuda_teach_gloo() {
  static torch::Library library(torch::Library::IMPL, "c10d", DispatchKey::CUDA, __FILE__, __LINE__);
  struct Silence : WarningHandler {
    void process(const Warning&) override {}
  } silence;
  WarningUtils::WarningHandlerGuard guard(&silence);
  for (const auto& op : Dispatcher::singleton().getAllOpNames()) {
    if (op.name.starts_with("c10d::") && op.overload_name.empty())
      library.impl(op.name.c_str(), torch::CppFunction::makeFromBoxedFunction<run_gloo_collective>());
  }
}
}

}  // namespace fake_cuda

namespace c10d {

// DistributedDataParallel insists on timing its passes.
struct IdleTimer : Timer {
  explicit IdleTimer(c10::Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};
C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kCUDA, IdleTimer);

}  // namespace c10d

namespace at {

struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return fake_cuda::MOST_DEVICES; }
  DeviceIndex getCurrentDevice() const override { return fake_cuda::current_device; }
  bool isPinnedPtr(const void* data) const override { return fake_cuda::is_pinned(data); }
  Allocator* getPinnedMemoryAllocator() const override { return &fake_cuda::pinned_allocator; }
  const Generator& getDefaultGenerator(DeviceIndex index) const override { return fake_cuda::default_generator(index); }
  Generator getNewGenerator(DeviceIndex index) const override { return make_generator<fake_cuda::DeviceGenerator>(index); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
