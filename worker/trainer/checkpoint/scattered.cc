#include "worker/trainer/checkpoint/scattered.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "common/storage/job_folder.h"
#include "worker/trainer/base/activity.h"
#include "worker/trainer/format/scalar_type.h"

namespace ballast {
namespace {

// Elements of a flattened tensor.
struct Range {
  int64_t begin = 0;
  int64_t count = 0;
  DType type = DType::kOther;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Range, begin, count, type)

// By the tensor's name.
using Ranges = std::map<std::string, Range>;

// What one rank has and wants.
struct Listing {
  // In order. Only the counts and types are known.
  std::vector<Ranges> shards;
  Ranges wanted;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Listing, shards, wanted)

std::vector<Listing> ExchangeListings(const Listing& mine, Collectives& ranks) {
  const std::string text = nlohmann::json(mine).dump();
  const double longest = std::ranges::max(ranks.Exchange({static_cast<double>(text.size())}))[0];
  std::vector<Listing> all;
  for (const std::string& theirs : ranks.ExchangeText(text, static_cast<int64_t>(longest))) {
    all.push_back(nlohmann::json::parse(theirs));
  }
  return all;
}

// One tensor's piece in one shard, on its way to one rank.
struct Move {
  int from = 0;
  int to = 0;
  // The first is null unless this rank sends, and the second unless it receives.
  const SafetensorsReader* shard = nullptr;
  const StateTensor* target = nullptr;
  Range piece;
  Range wanted;
};

// Returns how many elements the two ranges share.
absl::StatusOr<int64_t> Carry(const std::string& name, const Move& move, Collectives& ranks) {
  const int64_t begin = std::max(move.piece.begin, move.wanted.begin);
  const int64_t end =
      std::min(move.piece.begin + move.piece.count, move.wanted.begin + move.wanted.count);
  if (begin >= end || move.piece.type != move.wanted.type) return 0;
  for (int64_t at = begin; at < end; at += kChunkElements) {
    const int64_t count = std::min<int64_t>(kChunkElements, end - at);
    const at::Tensor host = at::empty({count}, ToScalarType(move.piece.type));
    if (move.shard == nullptr) {
      ranks.Receive(move.from, host);
    } else {
      RETURN_IF_ERROR(
          move.shard->Read(*move.shard->Find(name), at - move.piece.begin, count, host.data_ptr()));
    }
    if (move.target == nullptr) {
      ranks.Send(move.to, host);
    } else {
      move.target->data.narrow(0, at - move.wanted.begin, count).copy_(host);
    }
    NoteMove();
  }
  return end - begin;
}

}  // namespace

absl::Status LoadScatteredState(const Path& folder, int shards,
                                const std::vector<StateTensor>& state, Collectives& ranks) {
  const int me = ranks.rank();
  std::vector<SafetensorsReader> files;
  Listing mine;
  for (int shard = 0; shard < shards; ++shard) {
    if (ReaderOfShard(shard, shards, ranks.size()) != me) continue;
    ASSIGN_OR_RETURN(SafetensorsReader file, SafetensorsReader::Open(ShardFile(folder, shard)));
    Ranges& held = mine.shards.emplace_back();
    for (const auto& [name, entry] : file.entries()) {
      held[name] = {.count = Elements(entry.shape), .type = entry.type};
    }
    files.push_back(std::move(file));
  }
  std::map<std::string, const StateTensor*> targets;
  for (const StateTensor& tensor : state) {
    targets[tensor.name] = &tensor;
    mine.wanted[tensor.name] = {.begin = tensor.begin,
                                .count = tensor.data.numel(),
                                .type = ToDType(tensor.data.scalar_type())};
  }
  const std::vector<Listing> all = ExchangeListings(mine, ranks);
  std::set<std::string> names;
  for (const Listing& listing : all) {
    for (const auto& [name, range] : listing.wanted) names.insert(name);
  }

  // All ranks go through the moves in one order, so none waits for another in a circle.
  for (const std::string& name : names) {
    int64_t missing = targets.contains(name) ? targets[name]->data.numel() : 0;
    int64_t offset = 0;
    for (int from = 0; from < ranks.size(); ++from) {
      for (size_t index = 0; index < all[from].shards.size(); ++index) {
        const auto piece = all[from].shards[index].find(name);
        if (piece == all[from].shards[index].end()) continue;
        Move move{.from = from,
                  .shard = from == me ? &files[index] : nullptr,
                  .piece = piece->second,
                  .wanted = {}};
        move.piece.begin = std::exchange(offset, offset + move.piece.count);
        for (move.to = from == me ? 0 : me; move.to < (from == me ? ranks.size() : me + 1);
             ++move.to) {
          const auto wanted = all[move.to].wanted.find(name);
          if (wanted == all[move.to].wanted.end()) continue;
          move.wanted = wanted->second;
          move.target = move.to == me ? targets[name] : nullptr;
          ASSIGN_OR_RETURN(const int64_t moved, Carry(name, move, ranks));
          if (move.to == me) missing -= moved;
        }
      }
    }
    if (missing == 0) continue;
    return absl::DataLossError(absl::StrCat(folder.native(), " lacks all or part of ", name, "."));
  }
  return absl::OkStatus();
}

}  // namespace ballast
