@"%~dp0python\python.exe" -I -m numoe_orchestrator %*
