// Why a script failed, from what it left behind. Pure.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "ballast/v1/rank.pb.h"

namespace ballast {

inline constexpr size_t kMaxMessageBytes = 2 << 10;
inline constexpr size_t kMaxTracebackBytes = 8 << 10;

// Cuts the texts to their limits, and gives a CRASH the cause that its words name.
v1::RankFailure Classified(v1::RankFailure failure);

// The Python or C++ exception, or the complaint of a missing program, that a log ends with.
// One that more than `lines_after` lines of ordinary output follow was dealt with.
std::optional<v1::RankFailure> FailureInLog(std::string_view tail, int exit_code,
                                            size_t lines_after = 15);
// From the file that torch's @record writes.
std::optional<v1::RankFailure> FailureInErrorFile(std::string_view json);

// The last few lines, as UTF-8. Of one that was drawn again and again, only its last state.
std::string EndOfLog(std::string_view tail);

}  // namespace ballast
