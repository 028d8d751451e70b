// The files of python/, which every Python that a command starts runs first, through PYTHONPATH.
// They keep an unchanged transformers Trainer from starting again over its own saves.
#pragma once

#include "common/base/files.h"

namespace ballast {

inline Path PythonHookFolder(const Path& attempt_folder) { return attempt_folder / ".python"; }

absl::Status WritePythonHook(const Path& attempt_folder);

}  // namespace ballast
