#include "server/scheduler/scheduler.h"

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <numeric>
#include <ranges>

#include "absl/strings/str_cat.h"
#include "common/units.h"

namespace ballast {
namespace {

template <typename... Parts>
Placement Waits(const Parts&... parts) {
  Placement placement;
  placement.reason = absl::StrCat(parts...);
  return placement;
}

template <typename... Parts>
Placement LacksNodes(const Parts&... parts) {
  Placement placement = Waits(parts...);
  placement.lacks_nodes = true;
  return placement;
}

class Pass {
 public:
  Pass(std::vector<Capacity> nodes, std::vector<Holder> running)
      : nodes_(std::move(nodes)), running_(std::move(running)) {
    for (const bool on_gpus : {false, true}) {
      for (const Capacity& node : nodes_) {
        PoolOf(on_gpus).total += node.total(on_gpus);
        PoolOf(on_gpus).free += std::max(0, node.free(on_gpus));
      }
    }
    // The order in which they are asked to yield: the least important, then the youngest.
    std::ranges::stable_sort(running_, [](const Holder& a, const Holder& b) {
      return std::pair(a.priority, b.started) < std::pair(b.priority, a.started);
    });
    for (const Holder& holder : running_) {
      held_[holder.user] += holder.ranks;
      if (holder.leaving) PoolOf(holder.on_gpus).freeing += Usable(holder);
    }
  }

  int HeldBy(const std::string& user) { return held_[user]; }

  Placement Decide(const Demand& demand) {
    if (nodes_.empty()) return LacksNodes(kWaitingForANode);
    const bool on_gpus =
        demand.device == "cuda" || (demand.device == "auto" && PoolOf(true).total > 0);
    Pool& pool = PoolOf(on_gpus);
    const int least = demand.min_ranks > 0 ? demand.min_ranks : demand.ranks;
    const std::string wanted = Count(least, on_gpus ? "GPU" : "CPU slot");
    if (least > pool.total) {
      return LacksNodes("Waiting for more nodes: it needs ", wanted,
                        ", and those that take work have ", pool.total,
                        ". Lower resources.ranks, or set resources.min_ranks.");
    }
    const int most = std::min(demand.ranks, Allowance(demand.user, demand.max_slots));
    if (most < least) {
      return Waits("Waiting for ", demand.user, "'s other jobs: its token allows ",
                   Count(demand.max_slots, "slot"), ".");
    }
    if (pool.free >= least) {
      const int ranks = std::min(most, pool.free);
      Placement placement;
      placement.shares = Pack(ranks, on_gpus, demand.preferred, nodes_);
      placement.passed = pool.blocked;
      pool.free -= ranks;
      held_[demand.user] += ranks;
      return placement;
    }
    Placement placement = Waits("Waiting for other jobs to save and make way for it.");
    placement.claims = Claim(demand, on_gpus, least, placement.victims);
    placement.passed = pool.blocked;
    if (placement.claims) return placement;
    if (!pool.blocked.empty())
      return Waits("Waiting for ", wanted, " to be free, behind an earlier job.");
    pool.blocked = demand.id;
    return Waits("Waiting for ", wanted, " to be free.");
  }

  // With what no waiting job can use. The most important first.
  std::vector<std::string> Grow() {
    std::vector<std::string> growing;
    for (const Holder& holder : running_ | std::views::reverse) {
      Pool& pool = PoolOf(holder.on_gpus);
      const int more =
          std::min({holder.more_ranks, pool.free, Allowance(holder.user, holder.max_slots)});
      if (more <= holder.unusable_ranks || !pool.blocked.empty()) continue;
      pool.free -= more;
      if (!holder.leaving && holder.may_yield) growing.push_back(holder.id);
    }
    return growing;
  }

 private:
  // Jobs span nodes, so any slot of a kind is as good as another.
  struct Pool {
    int total = 0;
    int free = 0;
    // Held by jobs that are on their way out, and not yet promised.
    int freeing = 0;
    // The first job that waits for this kind.
    std::string blocked;
  };

  static int Usable(const Holder& holder) { return holder.ranks - holder.unusable_ranks; }
  Pool& PoolOf(bool on_gpus) { return pools_[on_gpus ? 1 : 0]; }
  int Allowance(const std::string& user, int max_slots) {
    return max_slots > 0 ? max_slots - held_[user] : std::numeric_limits<int>::max();
  }

  // Keeps `needed` slots for the job, if enough can be freed.
  bool Claim(const Demand& demand, bool on_gpus, int needed, std::vector<std::string>& victims) {
    Pool& pool = PoolOf(on_gpus);
    int found = pool.free + pool.freeing;
    std::vector<Holder*> chosen;
    for (Holder& holder : running_) {
      if (found >= needed || holder.priority > demand.priority) break;
      // Among equals, only the job that is first in line may ask.
      if (holder.priority == demand.priority && !demand.claims && !pool.blocked.empty()) break;
      const bool outranked = holder.priority < demand.priority ||
                             (!holder.passed.empty() && holder.passed == demand.id);
      if (!outranked || holder.on_gpus != on_gpus || holder.leaving || !holder.may_yield) continue;
      chosen.push_back(&holder);
      found += Usable(holder);
    }
    if (found < needed) return false;
    // A later, larger victim may have made an earlier one needless.
    for (Holder* holder : chosen | std::views::reverse) {
      if (found - Usable(*holder) >= needed) {
        found -= Usable(*holder);
        continue;
      }
      holder->leaving = true;
      victims.push_back(holder->id);
    }
    pool.free = 0;
    pool.freeing = found - needed;
    return true;
  }

  std::vector<Capacity> nodes_;
  std::vector<Holder> running_;
  std::array<Pool, 2> pools_;
  std::map<std::string, int> held_;
};

}  // namespace

Decisions Place(const std::vector<Demand>& queue, std::vector<Capacity> nodes,
                std::vector<Holder> running) {
  std::vector<size_t> by_age(queue.size());
  std::iota(by_age.begin(), by_age.end(), 0);
  std::ranges::stable_sort(by_age, {}, [&](size_t index) { return queue[index].queued; });
  // By class, then by user, oldest first.
  std::map<std::tuple<int64_t, bool, bool>, std::map<std::string, std::deque<size_t>>> classes;
  for (const size_t index : by_age) {
    const Demand& demand = queue[index];
    classes[{-int64_t{demand.priority}, !demand.claims, !demand.recovering}][demand.user].push_back(
        index);
  }

  Pass pass(std::move(nodes), std::move(running));
  Decisions schedule{.placements = std::vector<Placement>(queue.size()), .growing = {}};
  for (auto& [rank, users] : classes) {
    // Each start changes who holds the fewest.
    std::map<std::tuple<int, absl::Time, size_t>, std::deque<size_t>*> turns;
    const auto line_up = [&](std::deque<size_t>& jobs) {
      if (jobs.empty()) return;
      const Demand& next = queue[jobs.front()];
      turns[{pass.HeldBy(next.user), next.queued, jobs.front()}] = &jobs;
    };
    for (auto& [user, jobs] : users) line_up(jobs);
    while (!turns.empty()) {
      std::deque<size_t>& jobs = *turns.extract(turns.begin()).mapped();
      schedule.placements[jobs.front()] = pass.Decide(queue[jobs.front()]);
      jobs.pop_front();
      line_up(jobs);
    }
  }
  schedule.growing = pass.Grow();
  return schedule;
}

}  // namespace ballast
