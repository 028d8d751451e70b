#include "common/remote/file_tree.h"
#include "common/remote/inputs.h"
#include "common/storage/folder_store.h"
#include "common/storage/job_folder.h"
#include "tests/support.h"
#include "worker/agent/staging/mirror.h"

namespace ballast {
namespace {

absl::Status Go(int64_t /*bytes*/) { return absl::OkStatus(); }

TEST(FolderStore, AnObjectAppearsWholeOrNotAtAllAndNeverBesideStorageThatIsAway) {
  const Scratch scratch;
  ObjectStore& store = LocalStore();
  EXPECT_TRUE(absl::IsUnavailable(store.Write(scratch / "job/a", "old")));
  EXPECT_FALSE(Exists(scratch / "job"));
  std::ofstream(StorageMarker(scratch / "")) << "id";
  ASSERT_EQ(ErrorOf(store.Write(scratch / "job/a", "old")), "");
  int pieces = 0;
  EXPECT_FALSE(store
                   .Put(scratch / "job/a", 3 << 20,
                        [&](std::span<char>) {
                          return ++pieces < 3 ? absl::OkStatus() : absl::CancelledError();
                        })
                   .ok());
  EXPECT_EQ(store.Read(scratch / "job/a", 10).value(), "old");
  EXPECT_THAT(store.Names(DraftFolder(scratch / "")).value(), testing::IsEmpty());
}

TEST(FileTree, NoEntryLeadsOutOfItsFolder) {
  const auto check = [](const std::string& entries) {
    return CheckTree(Proto<v1::FileTree>(entries)).ok();
  };
  EXPECT_TRUE(check("entries { path: 'a' is_folder: true } entries { path: 'a/b' link: '/etc' }"));
  for (const char* path : {"", "/a", "../a", "a/../../b", "a//b", ".", "a/"}) {
    EXPECT_FALSE(check(absl::StrCat("entries { path: '", path, "' }"))) << path;
  }
  EXPECT_FALSE(
      check("entries { path: 'a' link: '/etc' } entries { path: 'a-' } entries { path: 'a/b' }"));
  EXPECT_FALSE(check("entries { path: 'a' link: '/etc' is_folder: true } entries { path: 'a/b' }"));
  EXPECT_FALSE(check("entries { path: 'a' link: '/etc/passwd' } entries { path: 'a' }"));
  EXPECT_FALSE(check("entries { path: 'a' bytes: 1 chunks: '../.ballast-storage' }"));
  EXPECT_FALSE(check("entries { path: 'a' bytes: 1 }"));
}

TEST(Inputs, GlobsMatchAsPythonsDo) {
  for (const char* path : {"a.jsonl", "x/a.jsonl", "x/y/a.jsonl"})
    EXPECT_TRUE(MatchesGlob("**/*.jsonl", path)) << path;
  for (const char* path : {".a.jsonl", ".x/a.jsonl", "a.json"})
    EXPECT_FALSE(MatchesGlob("**/*.jsonl", path)) << path;
  EXPECT_TRUE(MatchesGlob("x/**", "x/y/a"));
  EXPECT_TRUE(MatchesGlob("part-[0-4]?", "part-31"));
  EXPECT_FALSE(MatchesGlob("*.jsonl", "x/a.jsonl"));
}

TEST(Mirror, AnUploadThatBreaksOffLeavesAnEarlierState) {
  const Scratch scratch;
  std::filesystem::create_directory(scratch / "here");
  std::ofstream(StorageMarker(scratch / "")) << "id";
  auto time = std::filesystem::file_time_type::clock::now() - std::chrono::hours(1);
  const auto write = [&](const char* name) {
    std::ofstream(scratch / "here" / name) << name;
    last_write_time(scratch / "here" / name, time += std::chrono::seconds(1));
  };
  const auto stored = [&] { return LocalStore().Names(scratch / "there").value(); };
  Mirror mirror(LocalStore(), scratch / "here", scratch / "there");
  write("old");
  ASSERT_EQ(ErrorOf(mirror.Upload(/*last=*/true, Go)), "");
  for (const char* name : {"weights", "done"}) write(name);
  std::filesystem::remove(scratch / "here/old");
  int files = 0;
  EXPECT_FALSE(
      mirror
          .Upload(/*last=*/true,
                  [&](int64_t) { return ++files < 2 ? absl::OkStatus() : absl::CancelledError(); })
          .ok());
  EXPECT_THAT(stored(), testing::UnorderedElementsAre("old", "weights"));
  ASSERT_EQ(ErrorOf(mirror.Upload(/*last=*/true, Go)), "");
  EXPECT_THAT(stored(), testing::UnorderedElementsAre("weights", "done"));
}

}  // namespace
}  // namespace ballast
