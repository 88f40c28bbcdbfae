from cdplugin.data.images import StoredImages as StoredImages
