// One change to one job. The other files of this folder are functions on it.
#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "common/job/abilities.h"
#include "common/job/records.h"
#include "server/job/states.h"
#include "server/store/store.h"

namespace ballast {

// What must be done outside the database once a transaction is durable.
struct Effects {
  std::set<std::string> nodes_with_new_orders;
  // Jobs whose folders are to be cleaned up, and searched.
  std::set<std::string> untidy_jobs;
  std::set<std::string> unsearched_jobs;
  std::vector<double> recovery_seconds;
  std::vector<double> stall_seconds;
  std::vector<double> queue_seconds;
  // Whose records have been saved, and whose agents have been heard.
  std::set<std::string> changed_jobs;
  std::set<std::string> heard_nodes;
  // Nodes that an attempt's end is blamed on. Cluster takes these itself.
  std::vector<std::string> faulty_nodes;
};

// The record and the job's rows are edited within the caller's transaction. A function that
// returns an error has changed nothing.
struct JobEdit {
  const Abilities& can() const { return AbilitiesOf(job.spec()); }
  // The last one.
  v1::Attempt& attempt() const { return *job.mutable_attempts()->rbegin(); }

  // The only way to another state.
  void Enter(const Transition& next);
  void Note(v1::Event::Kind kind, const std::string& message);
  void Note(v1::Event event);
  // Queues a line for each of the job's webhooks.
  void Notify(std::string_view news);
  // Writes the record back.
  void Save();

  v1::JobRecord& record;
  Store& store;
  Effects& effects;
  absl::Time now;
  // Whether that node does not see the storage as a folder.
  std::function<bool(const std::string& node)> is_remote = [](const std::string&) { return false; };
  v1::Job& job = *record.mutable_job();
};

}  // namespace ballast
