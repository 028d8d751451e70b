# What `cmake --install` writes. Nothing in it names the checkout or the prefix, so both can be
# moved. The libraries and the Python interpreter stay where the build found them.
install(TARGETS ballast-trainer)
install(TARGETS ballast_engine DESTINATION libexec/ballast)
set(python_folders [["${0%/*}/../libexec/ballast"]])
configure_file(cmake/ballast-transformers.in install/ballast-transformers @ONLY)
install(PROGRAMS ${PROJECT_BINARY_DIR}/install/ballast-transformers TYPE BIN)
if(BALLAST_CUDA)
  # That build is installed second, over the trainer of the other.
  return()
endif()
install(TARGETS ballast ballast-server ballast-agent ballast-plan ballast-rescue)

# The other programs run it by its real path, so $0 is beside them.
set(prepare_folder [["${0%/*}/../libexec/ballast"]])
configure_file(cmake/ballast-prepare.in install/ballast-prepare @ONLY)
set(integrations_folder ${prepare_folder})
configure_file(cmake/ballast-integration.in install/ballast-integration @ONLY)
install(PROGRAMS ${PROJECT_BINARY_DIR}/install/ballast-prepare ${PROJECT_BINARY_DIR}/install/ballast-integration
  TYPE BIN)
install(DIRECTORY integrations/ballast_integrations worker/prepare/ballast_prepare
  worker/transformers/ballast_transformers DESTINATION libexec/ballast PATTERN __pycache__ EXCLUDE)

# As they lie in the checkout: the quickstart trains on the docs, and those link to the rest.
install(FILES CHANGELOG.md README.md DESTINATION share/ballast)
install(DIRECTORY deploy docs examples proto DESTINATION share/ballast USE_SOURCE_PERMISSIONS
  PATTERN __pycache__ EXCLUDE PATTERN CMakeLists.txt EXCLUDE
  REGEX "/deploy/(checks|conda|Dockerfile)$" EXCLUDE)

install(FILES client/cli/shells/bash DESTINATION share/bash-completion/completions RENAME ballast)
install(FILES client/cli/shells/zsh DESTINATION share/zsh/site-functions RENAME _ballast)
install(FILES client/cli/shells/fish DESTINATION share/fish/vendor_completions.d RENAME ballast.fish)
