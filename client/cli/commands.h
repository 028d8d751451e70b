// The commands of `ballast`. Each prints its own results. main turns an error
// into a message and an exit status: ABORTED is a job that did not succeed.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "client/cli/client.h"

namespace ballast {

// Every command's arguments and flags.
struct Arguments {
  std::string id;
  std::string file;
  std::vector<std::string> overrides;
  bool json = false;

  // check
  std::string card;
  std::string host_memory;
  // jobs, usage
  std::string state;
  std::string name;
  std::string user;
  std::string cause;
  std::string since;
  std::optional<int> limit;
  std::vector<std::string> where;
  std::string sort;
  std::string sweep;
  // jobs, label
  std::vector<std::string> labels;
  std::vector<std::string> remove;
  // compare
  std::vector<std::string> ids;
  // sweep
  bool detach = false;
  // steps, compare
  bool csv = false;
  // delete
  bool files_only = false;
  bool yes = false;
  // drain, undrain, forget
  std::string node;
  bool now = false;
  // token create
  std::string role;
  std::optional<int> max_priority;
  std::optional<int> max_slots;
  // logs
  std::optional<int> rank;
  std::optional<int> attempt;
  bool follow = false;
  // For `run`, which shows one rank's lines among its own.
  bool bare_lines = false;
  int first_attempt = 1;
  // export
  std::string folder;
  std::optional<int> step;
  bool best = false;
  std::string dtype = "auto";
  std::string format = "safetensors";
  bool merge = false;
  std::string merge_base;
  bool trust_remote_code = false;
};

using CommandFunction = absl::Status(Client& client, const Arguments& arguments);

// job_commands.cc
CommandFunction RunJob, SubmitJob, WaitForJob, WatchJob, PauseJob, ResumeJob, CancelJob, ForkJob,
    LabelJob;
// sweep_commands.cc
CommandFunction RunSweep, ListSweeps, ShowSweep, WaitForSweep, WatchSweep, CancelSweep, DeleteSweep;
// text_commands.cc
CommandFunction PrintRows, ListEvaluations;
// list_commands.cc
CommandFunction ListJobs, ListSteps, ListEvents, ListCheckpoints, ListNodes, ListUsage, ListTokens;
// admin_commands.cc
CommandFunction DrainNode, UndrainNode, ForgetNode, BackUp, DeleteJob, CreateToken, RevokeToken;
// A file each.
CommandFunction ShowJob, PrintLogs, CheckJob, ExportModel, CompareJobs, PrintPageLink;

// Its sources' losses, and its samples.
void PrintDetails(const v1::Evaluation& evaluation);
// Oldest first.
absl::StatusOr<std::vector<v1::Checkpoint>> FetchCheckpoints(Client& client, const std::string& id);

}  // namespace ballast
