// Opening the SQLite file, and bringing its schema up to date.
#pragma once

#include <SQLiteCpp/SQLiteCpp.h>

#include <memory>
#include <span>

#include "common/base/files.h"

namespace ballast {

// Entry N takes the schema from version N to N + 1. Released entries never change.
std::span<const char* const> Migrations();

// Refuses a place on a network or FUSE filesystem.
absl::Status CheckIsLocal(const Path& database);

// The one connection that writes, to a file that only its owner can read. Every commit is durable.
// A database that needs migrating is first copied to FILE.vN.backup. The caller holds the file's
// lock.
absl::StatusOr<std::unique_ptr<SQLite::Database>> OpenWriter(
    const Path& path, std::span<const char* const> migrations = Migrations());

// Writes a consistent copy in one file, without holding up the writer.
absl::Status BackUp(const Path& database, const Path& copy);

// A connection that sees what the writer has committed, and never blocks it.
absl::StatusOr<std::unique_ptr<SQLite::Database>> OpenReader(const Path& path);

}  // namespace ballast
