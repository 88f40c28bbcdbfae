from cdplugin.hosts.wilds.run import Steering as Steering
