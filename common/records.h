#pragma once

#include "ballast/v1/records.pb.h"

namespace ballast {

// The job holds nothing, and stays as it is unless it is resumed.
inline bool IsStopped(v1::Job::State state) {
  return state == v1::Job::PAUSED || state == v1::Job::SUCCEEDED || state == v1::Job::FAILED ||
         state == v1::Job::CANCELLED;
}

inline int64_t BytesOf(const v1::Checkpoint& checkpoint) {
  int64_t bytes = 0;
  for (const v1::FileRecord& file : checkpoint.files()) bytes += file.bytes();
  return bytes;
}

}  // namespace ballast
