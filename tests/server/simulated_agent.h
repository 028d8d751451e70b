// A model of an agent and its ranks, for the server's simulation.
#pragma once

#include <deque>
#include <map>
#include <random>
#include <set>
#include <string>
#include <tuple>

#include "ballast/v1/agent.pb.h"
#include "common/base/files.h"

namespace ballast {

// Stands for the weights: it depends on which attempt made each step so far.
inline int64_t NextLineage(int64_t before, int attempt) {
  return ((before * 31) + attempt) % 1'000'003;
}

// What the ranks of one attempt share, whichever nodes they are on.
struct SimulatedGroup {
  int ranks_alive = 0;
  v1::Snapshot snapshot;
  // Set when rank 0 has saved for the last time.
  std::string exit;
};

class SimulatedAgent;

// What all nodes share.
struct SimulatedWorld {
  std::mt19937 random;
  // A real folder, which is renamed while it is away.
  Path storage;
  bool storage_away = false;
  // Whether an older copy of the database has been put back.
  bool restored = false;
  // By job: the step of each attempt's last save. A rollback may abandon those before a divergence.
  std::map<std::string, std::map<int, int>> saved_steps = {};
  std::map<std::string, int> last_diverged_attempt = {};
  // By job, task and first rank.
  std::set<std::tuple<std::string, int, int>> started_tasks = {};
  // By attempt folder.
  std::map<std::string, SimulatedGroup> groups = {};
  // By node. One that has died is absent.
  std::map<std::string, SimulatedAgent*> agents = {};
  // Tasks that began with a shard from another node.
  int fetched_snapshots = 0;

  // The step that the job must not go back beyond, as of before that attempt.
  int NewestState(const std::string& job, int attempt);
  bool OneIn(int count) { return random() % count == 0; }
};

// One process's lifetime: a new agent on the same node is a new object.
class SimulatedAgent {
 public:
  SimulatedAgent(v1::Node node, SimulatedWorld& world);
  ~SimulatedAgent();

  const v1::Hello& hello() const { return hello_; }
  const std::deque<v1::Report>& unacknowledged() const { return unacknowledged_; }
  // The attempts whose ranks are alive.
  std::vector<v1::Task> LiveAttempts() const;

  void Hear(const v1::ServerMessage& message);
  // Lets every task go a little further. With `faults`, some crash, diverge or run out of memory.
  void Work(bool faults);

 private:
  struct Running {
    v1::Task task;
    v1::TrainState state;
    bool ended = false;
    int yields = 0;
    // Not yet on disk.
    std::string journal;
    bool launched = false;
  };
  // What it has of a job's snapshots, besides those in its ranks' slots.
  struct Copies {
    std::deque<v1::HeldSnapshot> held;
    std::vector<v1::RankReport> relayed;
  };

  void Start(const v1::Task& task);
  void Launch(Running& running);
  std::vector<v1::HeldSnapshot> Holdings(const std::string& job);
  // Whether the task's holders have the shards that it needs here.
  bool Fetch(const v1::Task& task, const v1::Snapshot& snapshot);
  void Copy(const Running& running, bool faults);
  void Train(Running& running, bool faults);
  void Lead(Running& running, SimulatedGroup& group, bool faults);
  void Kill(Running& running);
  void Save(Running& running, const std::string& folder, const v1::TrainState& state);
  void End(Running& running, const std::string& exit, const std::string& why_not = "");
  void Tell(const Running& running, v1::Report report);
  void Tell(const Running& running, const v1::RankReport& said);

  v1::Hello hello_;
  SimulatedWorld& world_;
  v1::Orders orders_;
  std::map<std::pair<std::string, int>, Running> tasks_;
  // By job. The two newest, as the slots have them.
  std::map<std::string, std::deque<v1::HeldSnapshot>> snapshots_;
  std::map<std::string, Copies> copies_;
  std::deque<v1::Report> unacknowledged_;
  int64_t sequence_ = 0;
};

}  // namespace ballast
