#include "tests/simulator/runtime/machine.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <numeric>
#include <sstream>

namespace ballast::simulator {
namespace {

constexpr int64_t kMiB = 1 << 20;

constexpr std::array<Card, 4> kCards = {{
    {"h100", "NVIDIA H100 80GB HBM3", 90, 132, 2048, 227 << 10, 81'090 * kMiB, 989.4e12, 66.9e12,
     3.35e12, 64e9},
    {"rtx4090", "NVIDIA GeForce RTX 4090", 89, 128, 1536, 99 << 10, 24'210 * kMiB, 165.2e12,
     82.6e12, 1.008e12, 32e9},
    {"v100", "Tesla V100-SXM2-16GB", 70, 80, 2048, 96 << 10, 16'140 * kMiB, 125e12, 15.7e12, 900e9,
     16e9},
    {"p100", "Tesla P100-SXM2-16GB", 60, 56, 2048, 48 << 10, 16'270 * kMiB, 21.2e12, 10.6e12, 732e9,
     16e9},
}};

std::string Variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

std::vector<std::string> ListIn(const char* name) {
  std::vector<std::string> words;
  std::istringstream text(Variable(name));
  for (std::string word; std::getline(text, word, ',');) words.push_back(word);
  return words;
}

Machine Describe() {
  Machine machine;
  for (const std::string& key : ListIn("SIMULATED_CARDS")) {
    machine.cards.push_back(&kCards.at(std::ranges::find(kCards, key, &Card::key) - kCards.data()));
  }
  if (std::getenv("CUDA_VISIBLE_DEVICES") == nullptr) {
    machine.visible.resize(machine.cards.size());
    std::iota(machine.visible.begin(), machine.visible.end(), 0);
  }
  // As in CUDA, the list ends at the first entry that names no card.
  for (const std::string& word : ListIn("CUDA_VISIBLE_DEVICES")) {
    size_t index = 0;
    if (!(std::istringstream(word) >> index) || index >= machine.cards.size()) break;
    machine.visible.push_back(static_cast<int>(index));
  }
  machine.driver = std::stoi(Variable("SIMULATED_DRIVER"));
  machine.dry = !Variable("SIMULATED_DRY").empty();
  machine.broken_kernel = Variable("SIMULATED_BROKEN_KERNEL");
  machine.folder = Variable("SIMULATED_FOLDER");
  machine.counts = Variable("SIMULATED_COUNTS");
  return machine;
}

}  // namespace

const Machine& TheMachine() {
  static const Machine& machine = *new Machine(Describe());
  return machine;
}

int& CurrentDevice() {
  thread_local int device = 0;
  return device;
}

void Fault(const std::string& message) {
  std::ofstream(TheMachine().folder / "faults", std::ios::app) << message << '\n';
  std::fprintf(stderr, "Simulated GPU: %s\n", message.c_str());
  std::abort();
}

}  // namespace ballast::simulator
