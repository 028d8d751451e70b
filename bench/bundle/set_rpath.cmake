# cmake -DFILE=PROGRAM -DRPATH=FOLDERS -P set_rpath.cmake. The new path must fit in the old one's place.
file(RPATH_SET FILE "${FILE}" NEW_RPATH "${RPATH}")
