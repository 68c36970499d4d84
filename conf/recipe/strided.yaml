# Views with padded rows and their outer axes in reverse order. The gaps hold NaN.
layout: padded
