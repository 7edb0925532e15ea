"""The sources of pairs: annotated pictures, and data sets that come as pairs already."""
