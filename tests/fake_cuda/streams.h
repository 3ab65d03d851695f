// Streams and events. A kernel runs at once, on the host, but vector clocks keep the order that CUDA would guarantee.
#pragma once
#include <c10/util/Exception.h>

#include <algorithm>
#include <cstdint>
#include <mutex>
#include <string>
#include <vector>

namespace fake_cuda {

// Guards all state. Nothing that needs Python's lock may run under it.
inline std::recursive_mutex state_mutex;
using Lock = std::lock_guard<std::recursive_mutex>;

// One launch: its stream, and how many launches that stream has had up to it.
struct Launch {
  size_t stream;
  uint64_t count;
};

// For each stream, how many of its launches are known to have finished.
struct Clock {
  std::vector<uint64_t> counts;

  bool covers(Launch launch) const { return launch.stream < counts.size() && counts[launch.stream] >= launch.count; }
  uint64_t& of(size_t stream) {
    if (stream >= counts.size()) counts.resize(stream + 1);
    return counts[stream];
  }
  void merge(const Clock& other) {
    for (size_t stream = 0; stream < other.counts.size(); ++stream) of(stream) = std::max(of(stream), other.counts[stream]);
  }
};

// A process uses one device, so the default streams of all devices are stream 0.
inline std::vector<Clock>& streams = *new std::vector<Clock>(1);
inline Clock& host_clock = *new Clock;
inline thread_local size_t current_stream = 0;

inline Launch launch_on(size_t stream) { return {stream, ++streams[stream].of(stream)}; }

// Whether `earlier` is sure to finish before whatever is launched on `stream` next.
inline bool precedes(Launch earlier, size_t stream) { return streams[stream].covers(earlier) || host_clock.covers(earlier); }

// The races so far, one on each line. They are kept as well as thrown, because the code under test may catch errors.
inline std::string& races = *new std::string;

// Python's observer of the host's waits for the device, if `torch.cuda.set_sync_debug_mode` is on. False forbids the wait.
inline bool (*sync_observer)(const char* cause) = nullptr;

inline void report_sync(const std::string& cause) {
  TORCH_CHECK(!sync_observer || sync_observer(cause.c_str()), "called a synchronizing CUDA operation: ", cause);
}

}  // namespace fake_cuda
