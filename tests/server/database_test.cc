#include "server/store/database.h"

#include "tests/support.h"

namespace ballast {
namespace {

std::vector<const char*> MigrationsAnd(const char* next) {
  std::vector<const char*> all(Migrations().begin(), Migrations().end());
  all.push_back(next);
  return all;
}

class Database : public testing::Test {
 protected:
  Database() { OpenWriter(path_).value()->exec("INSERT INTO nodes VALUES ('kept', x'')"); }

  Scratch scratch_;
  Path path_ = scratch_ / "ballast.db";
};

TEST_F(Database, CommitsAreDurableAndLogged) {
  const auto db = OpenWriter(path_).value();
  EXPECT_EQ(db->execAndGet("PRAGMA journal_mode").getString(), "wal");
  EXPECT_EQ(db->execAndGet("PRAGMA synchronous").getInt(), 2);
}

TEST_F(Database, AMigrationRunsOnceAfterABackupAndAnOlderReleaseThenRefusesIt) {
  const auto later = MigrationsAnd("ALTER TABLE nodes ADD COLUMN rack TEXT DEFAULT 'r1'");
  for (int opening = 0; opening < 2; ++opening) {
    EXPECT_EQ(
        OpenWriter(path_, later).value()->execAndGet("SELECT name || rack FROM nodes").getString(),
        "keptr1");
  }
  EXPECT_THAT(ErrorOf(OpenWriter(path_)), HasSubstr("Upgrade Ballast"));
  const Path backup = absl::StrCat(path_.native(), ".v", Migrations().size(), ".backup");
  EXPECT_EQ(OpenWriter(backup).value()->execAndGet("SELECT name FROM nodes").getString(), "kept");
}

TEST_F(Database, AMigrationThatFailsChangesNothing) {
  EXPECT_FALSE(OpenWriter(path_, MigrationsAnd("DELETE FROM nodes; NONSENSE")).ok());
  EXPECT_EQ(OpenWriter(path_).value()->execAndGet("SELECT name FROM nodes").getString(), "kept");
}

TEST_F(Database, OtherFilesAreRefusedAndLeftAlone) {
  const Path other = scratch_ / "other.db";
  SQLite::Database(other.native(), SQLite::OPEN_READWRITE | SQLite::OPEN_CREATE)
      .exec("CREATE TABLE mine (x)");
  EXPECT_THAT(ErrorOf(OpenWriter(other)), HasSubstr("some other program's database"));
  const Path notes = scratch_.Write("notes.txt", std::string(200, 'x'));
  EXPECT_THAT(ErrorOf(OpenWriter(notes)), HasSubstr("notes.txt"));
  EXPECT_EQ(ReadFile(notes, 1000).value(), std::string(200, 'x'));
}

}  // namespace
}  // namespace ballast
