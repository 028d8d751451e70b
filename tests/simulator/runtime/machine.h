// The simulated machine, as launch.py describes it in the environment.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace ballast::simulator {

// The rates are NVIDIA's published ones, without sparsity.
struct Card {
  std::string_view key;
  std::string_view name;
  int capability;
  int multiprocessors;
  int threads_per_multiprocessor;
  int most_shared_bytes;
  int64_t memory_bytes;
  double half_flops;
  double float_flops;
  double memory_bytes_per_second;
  double link_bytes_per_second;
};

struct Machine {
  std::vector<const Card*> cards;
  // By CUDA's device number, an index into `cards`.
  std::vector<int> visible;
  // As CUDA writes versions: 12080 for 12.8.
  int driver = 0;
  bool dry = false;
  // A planted fault: the fused kernel of this name does nothing.
  std::string broken_kernel;
  // The processes that have the same one share the cards.
  std::filesystem::path folder;
  // Where each process writes its counts; empty if none is wanted.
  std::filesystem::path counts;

  const Card& card(int device) const { return *cards[visible.at(device)]; }
};

const Machine& TheMachine();

// Of the calling thread.
int& CurrentDevice();

// A dry run leaves what is larger untouched. What is smaller may decide shapes and branches.
inline constexpr size_t kMostDryBytes = 256 << 10;

// For what a real card would do wrong in silence, or only sometimes. It adds the message to the
// file `faults` in the machine's folder, since a restart would hide it, and aborts.
[[noreturn]] void Fault(const std::string& message);

}  // namespace ballast::simulator
