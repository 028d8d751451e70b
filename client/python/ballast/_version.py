# The version of all of Ballast: CMakeLists.txt and the packages read this line.
__version__ = "0.1.0"
