#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "ballast/v1/plan.pb.h"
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

// "a", "a and b", "a and 3 more nodes".
inline std::string NameNodes(const v1::Attempt& attempt) {
  std::vector<std::string> nodes;
  for (const v1::Attempt::Rank& rank : attempt.ranks()) {
    if (nodes.empty() || nodes.back() != rank.node()) nodes.push_back(rank.node());
  }
  if (nodes.size() == 1) return nodes[0];
  return nodes[0] + " and " +
         (nodes.size() == 2 ? nodes[1] : std::to_string(nodes.size() - 1) + " more nodes");
}

inline std::string EngineOf(const v1::ModelSource& source) {
  return source.has_module() ? "transformers" : "native";
}

inline int32_t EvaluationMicroBatch(const v1::Layout& layout) {
  const int32_t own = layout.evaluation_micro_batch_size();
  return own > 0 ? std::min(own, layout.micro_batch_size()) : layout.micro_batch_size();
}

inline std::string OffloadOf(const v1::Layout& layout) {
  return layout.offload().empty() ? "none" : layout.offload();
}

inline void ShowLayout(const v1::Layout& layout, v1::Attempt& attempt) {
  attempt.set_micro_batch_size(layout.micro_batch_size());
  attempt.set_evaluation_micro_batch_size(EvaluationMicroBatch(layout));
  attempt.set_threads(layout.threads());
  attempt.set_sharding(layout.sharding());
  attempt.set_recompute_activations(layout.recompute_activations());
  attempt.set_offload(layout.sharding().empty() ? "" : OffloadOf(layout));
}

// Of a Step or a Job, in the order of the names.
template <typename Record>
std::map<std::string, double> LoggedIn(const Record& record) {
  return {record.logged().begin(), record.logged().end()};
}

}  // namespace ballast
