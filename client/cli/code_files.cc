#include "client/cli/code_files.h"

#include <git2.h>

#include <memory>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/strip.h"

namespace ballast {
namespace {

namespace fs = std::filesystem;

// libgit2 reads ignore files only for a repository, so this is an empty one in `scratch`.
class Rules {
 public:
  static absl::StatusOr<Rules> For(const Path& top, const Path& scratch, const std::string& more) {
    git_repository* made = nullptr;
    const bool failed = git_repository_init(&made, scratch.c_str(), /*is_bare=*/1) != 0;
    Rules rules;
    rules.repository_.reset(made, git_repository_free);
    if (failed || git_repository_set_workdir(made, top.c_str(), /*update_gitlink=*/0) != 0 ||
        git_ignore_add_rule(made, more.c_str()) != 0) {
      return absl::InternalError(git_error_last()->message);
    }
    return rules;
  }

  bool Exclude(const Path& path, bool is_folder) const {
    int ignored = 0;
    git_ignore_path_is_ignored(&ignored, repository_.get(),
                               (path.native() + (is_folder ? "/" : "")).c_str());
    return ignored != 0;
  }

 private:
  std::shared_ptr<git_repository> repository_;
};

Path RepositoryAbove(const Path& workdir) {
  for (Path folder = workdir; folder.has_relative_path(); folder = folder.parent_path()) {
    if (Exists(folder / ".git")) return folder;
  }
  return workdir;
}

}  // namespace

absl::StatusOr<std::vector<std::string>> ListCode(const Path& workdir, size_t most) {
  git_libgit2_init();
  // The user's own rules would make the upload differ from a colleague's.
  for (const int level : {GIT_CONFIG_LEVEL_SYSTEM, GIT_CONFIG_LEVEL_XDG, GIT_CONFIG_LEVEL_GLOBAL}) {
    git_libgit2_opts(GIT_OPT_SET_SEARCH_PATH, level, "");
  }
  std::string scratch = fs::temp_directory_path() / "ballast-XXXXXX";
  if (mkdtemp(scratch.data()) == nullptr) return Errno(scratch);
  const absl::Cleanup remove = [&] { fs::remove_all(scratch); };
  const Path empty = Path(scratch) / "empty";
  RETURN_IF_ERROR(MakeFolder(empty));
  const absl::StatusOr<std::string> text = ReadFile(workdir / ".ballastignore", 1 << 20);
  if (!text.ok() && !absl::IsNotFound(text.status())) return Invalid(text.status().message());
  const std::string own_rules(absl::StripPrefix(text.value_or(""), "\xEF\xBB\xBF"));
  ASSIGN_OR_RETURN(const Rules own, Rules::For(empty, Path(scratch) / "own", own_rules));
  Path top = RepositoryAbove(workdir);
  ASSIGN_OR_RETURN(Rules git, Rules::For(top, Path(scratch) / "git", ""));
  // Such as a project in a home folder whose repository ignores everything.
  if (top != workdir && git.Exclude(workdir.lexically_relative(top), /*is_folder=*/true)) {
    ASSIGN_OR_RETURN(git, Rules::For(top = workdir, Path(scratch) / "alone", ""));
  }
  std::vector<std::string> paths;
  std::error_code error;
  Path last = workdir;
  for (fs::recursive_directory_iterator entry(workdir, error), end;
       entry != end && paths.size() <= most; entry.increment(error)) {
    last = entry->path();
    const Path path = last.lexically_relative(workdir);
    const bool is_folder = fs::is_directory(entry->symlink_status());
    if (path.filename() == ".git" || own.Exclude(path, is_folder) ||
        git.Exclude(last.lexically_relative(top), is_folder)) {
      entry.disable_recursion_pending();
    } else {
      paths.push_back(path);
    }
  }
  if (error) return Invalid(last.native(), ": ", error.message(), ".");
  return paths;
}

}  // namespace ballast
