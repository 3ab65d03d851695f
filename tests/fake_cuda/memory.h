// Device memory and pinned memory, and the races on them.
#pragma once
#include <c10/core/CPUAllocator.h>
#include <c10/core/Storage.h>
#include <c10/core/impl/alloc_cpu.h>

#include <cstring>
#include <map>
#include <set>
#include <utility>

#include "streams.h"

namespace fake_cuda {

constexpr int POISON = 0xFF;  // NaN in every floating-point type, and -1 in the signed integers.
inline thread_local c10::DeviceIndex current_device = 0;
inline int64_t allocated_bytes = 0, peak_bytes = 0;

struct Access {
  Launch launch;
  const char *begin, *end;
  bool writes;
  std::string name;

  bool overlaps(const Access& other) const { return begin < other.end && other.begin < end; }
  std::string describe() const { return c10::str(name, writes ? " writes" : " reads", " on stream ", launch.stream); }
};

// One allocation on the device. It belongs to the stream that was current, as in torch's caching allocator.
struct Block {
  c10::Storage host;
  int64_t bytes;
  size_t stream;
  std::vector<Access> accesses;
  std::set<size_t> recorded_streams;  // By `Tensor.record_stream`.

  // Notes an access, and throws if it conflicts with one that is not sure to have finished.
  void access(Access now) {
    for (const Access& old : accesses) {
      if ((old.writes || now.writes) && old.overlaps(now) && !precedes(old.launch, now.launch.stream)) {
        auto race = c10::str("Race: ", now.describe(), " without waiting for memory that ", old.describe(), ".");
        races += race + "\n";
        TORCH_CHECK(false, race);
      }
    }
    std::erase_if(accesses, [&](const Access& old) {
      bool inside = now.begin <= old.begin && old.end <= now.end;
      bool superseded = now.writes || (!old.writes && old.launch.stream == now.launch.stream);
      return host_clock.covers(old.launch) || (inside && superseded);
    });
    accesses.push_back(std::move(now));
  }
};

// By a stream, the other streams' accesses to the blocks that it has freed. Its next allocation may reuse any of them.
inline auto& freed_in_use = *new std::map<size_t, std::vector<Access>>;

inline void free_block(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  Lock lock(state_mutex);
  allocated_bytes -= block->bytes;
  for (const Access& access : block->accesses) {
    if (!precedes(access.launch, block->stream) && !block->recorded_streams.count(access.launch.stream))
      freed_in_use[block->stream].push_back(access);
  }
}

// Makes device memory of `host`.
inline c10::DataPtr adopt(const c10::Storage& host, c10::Device device) {
  Lock lock(state_mutex);
  for (const Access& access : std::exchange(freed_in_use[current_stream], {})) {
    if (!precedes(access.launch, current_stream))
      races += c10::str("Race: stream ", current_stream, " may reuse freed memory that ", access.describe(), ".\n");
  }
  auto bytes = static_cast<int64_t>(host.nbytes());
  peak_bytes = std::max(peak_bytes, allocated_bytes += bytes);
  return {host.mutable_data(), new Block{host, bytes, current_stream}, free_block, device};
}

inline Block* block_of(const c10::Storage& storage) { return storage.data_ptr().cast_context<Block>(free_block); }

inline c10::Storage poisoned_bytes(size_t bytes) {
  c10::Storage host(c10::Storage::use_byte_size_t(), bytes, c10::GetDefaultCPUAllocator(), true);
  if (bytes) std::memset(host.mutable_data(), POISON, bytes);
  return host;
}

struct DeviceAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override { return adopt(poisoned_bytes(bytes), {c10::kCUDA, current_device}); }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

// A copy to or from pinned memory that the host has not waited for. Until it has, a download's target holds poison, and
// an upload's source must not change.
struct Transfer {
  Access access;
  std::string bytes;

  void finish() const {
    auto* memory = const_cast<char*>(access.begin);
    if (access.writes)
      std::memcpy(memory, bytes.data(), bytes.size());
    else if (std::memcmp(memory, bytes.data(), bytes.size()))
      races += c10::str("Race: the host changed pinned memory that ", access.describe(), ".\n");
  }
};

inline auto& transfers = *new std::vector<Transfer>;
inline auto& pinned_sizes = *new std::map<const char*, size_t>;

template <typename Predicate>
void finish_transfers(Predicate chosen) {
  std::erase_if(transfers, [&](const Transfer& transfer) { return chosen(transfer.access) && (transfer.finish(), true); });
}

inline bool is_pinned(const void* data) {
  Lock lock(state_mutex);
  auto next = pinned_sizes.upper_bound(static_cast<const char*>(data));
  return next != pinned_sizes.begin() && data < std::prev(next)->first + std::prev(next)->second;
}

struct PinnedAllocator : c10::Allocator {
  static void free(void* data) {
    Lock lock(state_mutex);
    auto* begin = static_cast<const char*>(data);
    auto* end = begin + pinned_sizes.extract(begin).mapped();
    finish_transfers([&](const Access& access) { return begin <= access.begin && access.begin < end; });
    c10::free_cpu(data);
  }
  c10::DataPtr allocate(size_t bytes) override {
    Lock lock(state_mutex);
    void* data = c10::alloc_cpu(bytes = std::max<size_t>(bytes, 1));
    pinned_sizes[static_cast<const char*>(data)] = bytes;
    return {data, data, free, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

// The host has waited for all that `clock` covers.
inline void host_waits_for(const Clock& clock) {
  host_clock.merge(clock);
  finish_transfers([](const Access& access) { return host_clock.covers(access.launch); });
}

}  // namespace fake_cuda
