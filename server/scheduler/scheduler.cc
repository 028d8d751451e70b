#include "server/scheduler/scheduler.h"

#include <algorithm>
#include <array>
#include <deque>
#include <functional>
#include <map>
#include <numeric>
#include <ranges>

#include "absl/strings/str_cat.h"
#include "common/base/units.h"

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

// Slots that are as good as each other, since jobs span nodes.
struct Pool {
  bool on_gpus = false;
  // Its nodes allow commands.
  bool open = false;
  std::span<Capacity> nodes;
  int total = 0;
  int free = 0;
  // Held by jobs that are on their way out, and not yet promised.
  int freeing = 0;
  // The first job that waits for these.
  std::string blocked;
};

// The pools that one job can draw on.
using Pools = std::span<Pool>;

int Sum(Pools pools, int Pool::* field) {
  int sum = 0;
  for (const Pool& pool : pools) sum += pool.*field;
  return sum;
}

// What the job's end would add to them.
int Usable(const Holder& holder, Pools pools) {
  int ranks = 0;
  for (const Pool& pool : pools) {
    if (pool.on_gpus != holder.on_gpus) continue;
    ranks +=
        pool.open ? holder.open_ranks : holder.ranks - holder.unusable_ranks - holder.open_ranks;
  }
  return ranks;
}

// The first job that waits for any of them.
std::string Blocked(Pools pools) {
  const auto first = std::ranges::find_if(
      pools, [](const Pool& pool) { return pool.total > 0 && !pool.blocked.empty(); });
  return first == pools.end() ? "" : first->blocked;
}

class Pass {
 public:
  Pass(std::vector<Capacity> nodes, std::vector<Holder> running)
      : nodes_(std::move(nodes)), running_(std::move(running)) {
    open_nodes_ = std::ranges::stable_partition(nodes_, std::not_fn(&Capacity::allows_commands));
    for (int index = 0; Pool& pool : pools_) {
      pool.on_gpus = index >= 2;
      pool.open = index++ % 2 == 1;
      pool.nodes =
          pool.open ? open_nodes_ : std::span(nodes_).first(nodes_.size() - open_nodes_.size());
      for (const Capacity& node : pool.nodes) pool.total += node.total(pool.on_gpus);
    }
    CountFree(pools_);
    // The order in which they are asked to yield: the least important, then the youngest.
    std::ranges::stable_sort(running_, [](const Holder& a, const Holder& b) {
      return std::pair(a.priority, b.started) < std::pair(b.priority, a.started);
    });
    for (const Holder& holder : running_) {
      held_[holder.user] += holder.ranks;
      if (holder.leaving) CountAsFreeing(holder);
    }
  }

  int HeldBy(const std::string& user) { return held_[user]; }

  Placement Decide(const Demand& demand) {
    if (nodes_.empty()) return LacksNodes(kWaitingForANode);
    if (demand.command && open_nodes_.empty()) return LacksNodes(kWaitingForCommands);
    const bool on_gpus =
        demand.device == "cuda" ||
        (demand.device == "auto" && Sum(PoolsOf(true, demand.command), &Pool::total) > 0);
    const Pools pools = PoolsOf(on_gpus, demand.command);
    const int least = demand.min_ranks > 0 ? demand.min_ranks : demand.ranks;
    const std::string wanted = Count(least, on_gpus ? "GPU" : "CPU slot");
    if (const int total = Sum(pools, &Pool::total); least > total) {
      return LacksNodes("Waiting for more nodes: it needs ", wanted, ", and those that take work",
                        demand.command ? " and allow commands" : "", " have ", total,
                        ". Lower resources.ranks, or set resources.min_ranks.");
    }
    const int most = std::min(demand.ranks, Allowance(demand.user, demand.max_slots));
    if (most < least) {
      return Waits("Waiting for ", demand.user, "'s other jobs: its token allows ",
                   Count(demand.max_slots, "slot"), ".");
    }
    if (!demand.resumable && !Blocked(pools).empty()) {
      return Waits(
          "Waiting behind an earlier job, which it could not make way for: it is not known "
          "to resume (see recovery.resumable).");
    }
    if (const int free = Sum(pools, &Pool::free); free >= least) {
      return Start(demand, std::min(most, free), pools);
    }
    Placement placement = Waits("Waiting for other jobs to save and make way for it.");
    placement.claims = Claim(demand, pools, least, placement.victims);
    placement.passed = Blocked(pools);
    if (placement.claims) return placement;
    for (Pool& pool : pools) {
      if (pool.blocked.empty()) pool.blocked = demand.id;
    }
    return Waits("Waiting for ", wanted, " to be free",
                 placement.passed.empty() ? "." : ", behind an earlier job.");
  }

  // With what no waiting job can use. The most important first.
  std::vector<std::string> Grow() {
    std::vector<std::string> growing;
    for (const Holder& holder : running_ | std::views::reverse) {
      const Pools pools = PoolsOf(holder.on_gpus, holder.command);
      const int more = std::min(
          {holder.more_ranks, Sum(pools, &Pool::free), Allowance(holder.user, holder.max_slots)});
      if (more <= holder.unusable_ranks || !Blocked(pools).empty()) continue;
      Deduct(pools, &Pool::free, more);
      if (!holder.leaving && holder.may_yield) growing.push_back(holder.id);
    }
    return growing;
  }

 private:
  Pools PoolsOf(bool on_gpus, bool command) {
    return Pools(pools_).subspan(on_gpus ? 2 : 0, 2).last(command ? 1 : 2);
  }
  int Allowance(const std::string& user, int max_slots) {
    return max_slots > 0 ? max_slots - held_[user] : std::numeric_limits<int>::max();
  }
  void CountAsFreeing(const Holder& holder) {
    for (Pool& pool : pools_) pool.freeing += Usable(holder, Pools(&pool, 1));
  }
  static void CountFree(Pools pools) {
    for (Pool& pool : pools) {
      pool.free = 0;
      for (const Capacity& node : pool.nodes) pool.free += std::max(0, node.free(pool.on_gpus));
    }
  }
  static void Deduct(Pools pools, int Pool::* field, int slots) {
    for (Pool& pool : pools) {
      const int taken = std::min(slots, pool.*field);
      pool.*field -= taken;
      slots -= taken;
    }
  }

  Placement Start(const Demand& demand, int ranks, Pools pools) {
    Placement placement;
    placement.shares = Pack(ranks, pools[0].on_gpus, demand.preferred, demand.avoided,
                            demand.command ? open_nodes_ : std::span(nodes_));
    for (Pool& pool : pools) {
      const int before = pool.free;
      CountFree(Pools(&pool, 1));
      if (pool.free < before && placement.passed.empty()) placement.passed = pool.blocked;
    }
    held_[demand.user] += ranks;
    return placement;
  }

  // Keeps `needed` slots for the job, if enough can be freed.
  bool Claim(const Demand& demand, Pools pools, int needed, std::vector<std::string>& victims) {
    const int free = Sum(pools, &Pool::free);
    int found = free + Sum(pools, &Pool::freeing);
    // Among equals, only a job that is first in line may ask.
    const bool first = demand.claims || std::ranges::any_of(pools, [](const Pool& pool) {
                         return pool.total > 0 && pool.blocked.empty();
                       });
    std::vector<Holder*> chosen;
    for (Holder& holder : running_) {
      if (found >= needed || holder.priority > demand.priority) break;
      if (holder.priority == demand.priority && !first) break;
      const bool outranked = holder.priority < demand.priority ||
                             (!holder.passed.empty() && holder.passed == demand.id);
      if (!outranked || holder.leaving || !holder.may_yield) continue;
      chosen.push_back(&holder);
      found += Usable(holder, pools);
    }
    if (found < needed) return false;
    // A later, larger victim may have made an earlier one needless.
    for (Holder* holder : chosen | std::views::reverse) {
      if (found - Usable(*holder, pools) >= needed) {
        found -= Usable(*holder, pools);
        continue;
      }
      holder->leaving = true;
      CountAsFreeing(*holder);
      victims.push_back(holder->id);
    }
    Deduct(pools, &Pool::freeing, needed - free);
    for (Pool& pool : pools) {
      if (std::exchange(pool.free, 0) == 0) continue;
      for (Capacity& node : pool.nodes) {
        if (pool.on_gpus) node.free_gpus.clear();
        if (!pool.on_gpus) node.free_cpu_slots = 0;
      }
    }
    return true;
  }

  // Those that allow commands come last.
  std::vector<Capacity> nodes_;
  std::span<Capacity> open_nodes_;
  std::vector<Holder> running_;
  // CPU slots, then GPUs; of each, the open pool is second.
  std::array<Pool, 4> pools_;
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
