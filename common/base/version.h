// --version, for the programs that parse no flags.
#pragma once

namespace ballast {

// Prints the version, and returns true, if that is all that the arguments ask for.
bool AnswerVersion(int argc, char** argv);

}  // namespace ballast
