#pragma once

namespace ballast {

// The whole program, when an agent runs it as kExporterName. It takes an ExportCommand on
// kChannelFd, puts the export's files in the storage, and answers with an ExportResult.
int RunExporter();

}  // namespace ballast
