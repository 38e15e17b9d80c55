module mqrun

go 1.19
