// What transformers, PEFT, TRL and axolotl call things that a job file has under other names.
#pragma once

#include <string>

namespace ballast {

// A sentence that gives Ballast's name; empty if `key` is none of theirs.
std::string AdviceOnForeignName(const std::string& key);

}  // namespace ballast
