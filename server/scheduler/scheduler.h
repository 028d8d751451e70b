// Decides which waiting jobs start where, and which running ones make way. Pure.
//
// Jobs go by priority; among equals, those for which slots are being kept, then those
// whose user holds the fewest slots, then the oldest. A job that can resume may pass one that does
// not fit, but yields as soon as that lets the other start. So nothing starves, and no run time has
// to be guessed.
#pragma once

#include <string>
#include <vector>

#include "absl/time/time.h"
#include "server/scheduler/packing.h"

namespace ballast {

inline constexpr std::string_view kWaitingForANode = "Waiting for a node that takes work.";
inline constexpr std::string_view kWaitingForCommands =
    "Waiting for a node that allows commands: start an agent with --allow-commands.";

// A job that waits.
struct Demand {
  int ranks = 0;
  // auto, cpu or cuda.
  std::string device;
  std::string id = {};
  std::string user = {};
  int priority = 0;
  // 0 for `ranks`.
  int min_ranks = 0;
  // For all its user's jobs together; 0 for no limit.
  int max_slots = 0;
  // Others are yielding to it, or it has just given up its slots to get more.
  bool claims = false;
  // It has just crashed.
  bool recovering = false;
  absl::Time queued = {};
  // Where its snapshot is.
  Spread preferred = {};
  // It can use only nodes that allow commands.
  bool command = false;
  // It could make way, so it may go ahead of a job that waits.
  bool resumable = true;
  // A node that it uses only if the others lack the room.
  std::string avoided = {};
};

// A job that runs.
struct Holder {
  std::string id;
  int ranks = 0;
  bool on_gpus = false;
  std::string user = {};
  int priority = 0;
  // Those of its ranks whose slots are on nodes that take no new work.
  int unusable_ranks = 0;
  // The job that it was started ahead of.
  std::string passed = {};
  absl::Time started = {};
  // It will give its slots up without being asked again.
  bool leaving = false;
  bool may_yield = true;
  // It would restart for up to this many more.
  int more_ranks = 0;
  int max_slots = 0;
  bool command = false;
  // Those of its usable ranks whose nodes allow commands.
  int open_ranks = 0;
};

struct Placement {
  // By rank. Empty if the job must wait; `reason` then says for what.
  std::vector<Share> shares;
  std::string reason;
  // It would wait even if no other job ran.
  bool lacks_nodes = false;
  // The waiting job that this one goes ahead of.
  std::string passed;
  // Slots are being freed for it, by these jobs besides any that were already asked.
  bool claims = false;
  std::vector<std::string> victims;
};

struct Decisions {
  // One for each demand, in the order given.
  std::vector<Placement> placements;
  // The jobs that should restart with more ranks.
  std::vector<std::string> growing;
};

Decisions Place(const std::vector<Demand>& queue, std::vector<Capacity> nodes,
                std::vector<Holder> running = {});

}  // namespace ballast
