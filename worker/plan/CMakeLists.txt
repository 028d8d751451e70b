add_executable(ballast-plan main.cc check.cc engine_choice.cc origin.cc planner.cc resume_from.cc)
target_link_libraries(ballast-plan PRIVATE ballast_trainer_logic)
target_precompile_headers(ballast-plan REUSE_FROM ballast_messages)
