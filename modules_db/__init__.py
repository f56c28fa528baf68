module_db = []
