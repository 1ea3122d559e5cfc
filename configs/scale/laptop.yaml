# @package _global_
scale: laptop # the sizes that the experiments give: minutes on two cores
