user=tbuser
workers=8
