# What `cmake --install` puts under the prefix. Each module has its rule beside its target.
set(manual ${PROJECT_BINARY_DIR}/manual)

# Where the program's own libraries are, in the build folder and once it is installed.
set_target_properties(nibble PROPERTIES INSTALL_RPATH "$ORIGIN;$ORIGIN/../lib/nibble"
  BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS nibble RUNTIME DESTINATION bin)
install(DIRECTORY deploy/systemd/ DESTINATION lib/systemd/system)

install(FILES ${manual}/nibble.1.gz DESTINATION share/man/man1)
install(FILES ${manual}/nibble.bash DESTINATION share/bash-completion/completions RENAME nibble)
# Debian's zsh reads site-functions only under /usr/local, and vendor-completions only under /usr.
install(CODE "
  set(folder site-functions)
  if(CMAKE_INSTALL_PREFIX STREQUAL /usr)
    set(folder vendor-completions)
  endif()
  file(INSTALL \"${manual}/nibble.zsh\" RENAME _nibble
       DESTINATION \"\${CMAKE_INSTALL_PREFIX}/share/zsh/\${folder}\")")

install(DIRECTORY deploy/jobs deploy/slurm DESTINATION share/nibble USE_SOURCE_PERMISSIONS)
install(DIRECTORY proto DESTINATION share/nibble
        FILES_MATCHING PATTERN *.proto PATTERN internal EXCLUDE)
install(DIRECTORY docs DESTINATION share/doc/nibble)
install(FILES README.md CHANGELOG.md LICENSE DESTINATION share/doc/nibble)
install(FILES deploy/package/copyright DESTINATION share/doc/nibble)
if(TARGET nibble-cuda)
  install(FILES deploy/package/copyright DESTINATION share/doc/nibble-cuda COMPONENT cuda)
endif()
