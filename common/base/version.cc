#include "common/base/version.h"

#include <cstdio>
#include <string_view>

namespace ballast {

bool AnswerVersion(int argc, char** argv) {
  if (argc != 2 || std::string_view(argv[1]) != "--version") return false;
  std::puts(BALLAST_VERSION);
  return true;
}

}  // namespace ballast
