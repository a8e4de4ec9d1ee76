#!/bin/sh
# ccache runs the compiler through this on a miss.
echo "$*" >>/out/compiles
exec "$@"
